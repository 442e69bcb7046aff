"""Harbor needs Python 3.12, so scripts/test-harbor runs these in an environment of their own."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager

import pytest

import fumehood
from support import mocks

pytest.importorskip("harbor")

from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from fumehood.integrations.harbor import FumehoodEnvironment

pytestmark = pytest.mark.usefixtures("base")
DOCKERFILE = "FROM base\nRUN useradd -m agent\nWORKDIR /home/agent\n"
SERVER = """\
use IO::Socket::INET;
my $server = IO::Socket::INET->new(LocalPort => 80, Listen => 9) or die $!;
while (my $client = $server->accept) { print $client "from db\\n"; close $client }
"""
COMPOSE = """
services:
  main:
    depends_on: {db: {condition: service_healthy}}
  db:
    image: base
    command: perl /server.pl
    environment: {OWN: "${GIVEN:-}"}
    volumes: ["./server.pl:/server.pl:ro"]
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/localhost/80"]}
"""
SERVICES = {
    "task/environment/Dockerfile": DOCKERFILE,
    "task/environment/docker-compose.yaml": COMPOSE,
    "task/environment/server.pl": SERVER,
}


@pytest.fixture
def environment(hood, workspace, write):
    write({"task/environment/Dockerfile": DOCKERFILE})

    @asynccontextmanager
    async def start(config=(), **options):
        paths = TrialPaths(workspace / "trial")
        paths.mkdir()
        config = EnvironmentConfig(**dict(config))
        it = FumehoodEnvironment(
            workspace / "task/environment", "a", "A.b", paths, config, **options
        )
        try:
            await it.start(force_build=False)
            yield it
        finally:
            await it.stop(delete=True)

    yield start
    assert hood.sandboxes() == [] and not hood.volumes()


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_a_whole_run_through_harbors_command(hood, workspace, write, agent, reward):
    check = '[ "$(cat answer; stat -c %U answer)" = "from db\nagent" ]'
    write(SERVICES)
    write(
        {
            "task/task.toml": 'version = "1.0"\n[agent]\nuser = "agent"\n',
            "task/instruction.md": "Ask the database.",
            "task/solution/solve.sh": "#!/bin/bash\ncat </dev/tcp/db/80 >answer\n",
            "task/tests/test.sh": f"#!/bin/bash\n! {check}; echo $? >/logs/verifier/reward.txt\n",
        }
    )
    name = "fumehood.integrations.harbor:FumehoodEnvironment"
    subprocess.run(["harbor", "run", "-p", "task", "-a", agent, "-e", name, "-q"], check=True)

    [record] = workspace.glob("jobs/*/*/fumehood.jsonl")
    result = json.loads(record.with_name("result.json").read_text())
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": reward}
    lines = map(json.loads, record.read_text().splitlines())
    main = {it["service"]: it["sandbox_id"] for it in lines}["main"]
    touched = hood.records(sandbox_id=main, action="write", target="/home/agent/answer")
    assert bool(list(touched)) == bool(reward)
    assert hood.sandboxes() == []


async def test_commands_get_their_user_folder_and_variables(environment):
    async with environment({"workdir": "/opt", "env": {"A": "$x", "B": "1"}}) as it:
        script = 'echo "$(id -un) $PWD $A $B"; echo err >&2; exit 3'
        result = await it.exec(script, env={"B": "2"})
        assert (result.stdout, result.return_code) == ("root /opt $x 2\nerr\n", 3)
        with it.with_default_user("agent"):
            assert (await it.exec(script, cwd="/")).stdout == "agent / $x 1\nerr\n"
        assert (await it.exec("true", user="stranger")).return_code != 0
        assert (await it.exec("true", cwd="/missing")).return_code != 0


async def test_output_is_streamed_in_lines_and_a_late_command_goes_on(environment):
    lines = []

    async def note(text, _):
        lines.append(text)

    async with environment() as it:
        with it.scoped_output_callback(note):
            result = await it.exec(r"sleep 300 & printf 'a\nb'; sleep 0.1; printf 'c\nd'")
        assert lines == ["a\n", "bc\n", "d"] and result.stdout == "a\nbc\nd"
        with pytest.raises(RuntimeError, match="timed out after 1"):
            await it.exec("mkfifo /pipe; echo alive >/pipe", timeout_sec=1)
        assert (await it.exec("cat /pipe", timeout_sec=30)).stdout == "alive\n"


async def test_a_prebuilt_image_gets_the_environments_files(environment, workspace):
    (workspace / "task/environment/Dockerfile").rename(workspace / "task/environment/given")
    async with environment({"docker_image": "base", "workdir": "/new"}) as it:
        assert (await it.exec("cat given")).stdout == DOCKERFILE


async def test_other_services_and_a_stopped_main(environment, workspace, write):
    write(SERVICES)
    async with environment({"env": {"GIVEN": "yes"}}) as it:
        own = await it.service_exec("echo $OWN.$GIVEN >/opt/seen", service="db")
        await it.service_download_dir("/opt", workspace / "db", service="db")
        assert own.return_code == 0 and (workspace / "db/seen").read_text() == "yes.\n"
        await it.exec("echo kept >/kept; setsid sleep 300.5 &")
        assert (await it.exec("grep -q 30[0].5 /proc/*/cmdline")).return_code == 0
        await it.stop_service("main")
        assert (await it.exec("grep -q 30[0].5 /proc/*/cmdline")).return_code == 1
        await it.download_file("/kept", workspace / "kept")
        assert (workspace / "kept").read_text() == "kept\n"


async def test_the_callers_mounts_are_granted_and_a_tasks_are_not(environment, write, canary):
    mount = {"type": "bind", "source": str(canary.path), "target": "/given", "read_only": True}
    volume = {"type": "volume", "source": "data", "target": "/data"}
    async with environment(mounts=[mount, volume], auto_mounting=True) as it:
        assert (await it.exec("cat /given")).stdout == canary.content.decode()
        assert (await it.exec("echo >/given")).return_code != 0
        await it.exec("umask 77; echo log >/logs/agent/log", user="agent")
        await it.prepare_logs_for_host()
        log = it.trial_paths.agent_dir / "log"
        assert log.read_text() == "log\n" and log.stat().st_uid == os.getuid()

    own = {"services": {"main": {"volumes": [mount]}}}
    write({"task/environment/docker-compose.yaml": json.dumps(own)})
    with pytest.raises(fumehood.PolicyError, match="outside the task's folder"):
        async with environment():
            pass


async def test_a_symlink_can_lead_only_to_the_tasks_own_files(environment, workspace, write):
    write({"task/task.toml": "", "task/own/key": "own", "private/key": "secret"})
    link, config = workspace / "task/environment", {"docker_image": "base", "workdir": "/new"}
    shutil.rmtree(link)
    link.symlink_to("../private")
    with pytest.raises(fumehood.PolicyError, match="environment leads outside"):
        async with environment(config):
            pass
    link.unlink()
    link.symlink_to("own")
    async with environment(config) as it:
        assert (await it.exec("cat key")).stdout == "own"


@pytest.mark.parametrize("table", ["steps.verifier.env", "verifier.environment.env"])
async def test_a_variable_that_harbor_does_not_ask_about_needs_the_policy(
    environment, write, monkeypatch, table
):
    monkeypatch.setenv("USERS_KEY", "dummy")
    write({"task/task.toml": f'[[steps]]\nname = "one"\n[{table}]\nA = "${{USERS_KEY:-}}"\n'})
    write({"policy.toml": '[env]\npass = ["USERS_KEY"]'})
    with pytest.raises(fumehood.PolicyError, match="your variable 'USERS_KEY'"):
        async with environment({"docker_image": "base"}):
            pass
    async with environment({"docker_image": "base"}, policy="policy.toml") as it:
        assert (await it.exec("true")).return_code == 0


async def test_a_service_changes_only_its_trials_copy_of_the_task(environment, workspace, write):
    own = {"services": {"main": {"volumes": ["..:/task", "../tests:/seen:ro", "./new:/new"]}}}
    write({"task/environment/docker-compose.yaml": json.dumps(own)})
    write({"task/task.toml": "", "task/tests/test.sh": "first\n"})
    script = "echo more >>/task/tests/test.sh && ln -s /etc /task/solution && cat /seen/test.sh"
    for _ in range(2):
        async with environment({"docker_image": "base"}) as it:
            assert (await it.exec(f"touch /new/a && {script}")).stdout == "first\nmore\n"
    assert (workspace / "task/tests/test.sh").read_text() == "first\n"
    assert sorted(os.listdir(workspace / "task")) == ["environment", "task.toml", "tests"]
    assert not (workspace / "task/environment/new").exists()


async def test_resources_become_limits_and_a_gpu_needs_leave(environment):
    async with environment({"cpus": 1, "memory_mb": 64}) as it:
        assert (await it.exec("nproc")).stdout == "1\n"
        assert (await it.exec("""perl -e '$x = "a" x shift' 1000000""")).return_code == 0
        result = await it.exec("""perl -e '$x = "a" x shift' 200000000""")
        assert result.return_code == 137 and "limits.memory" in result.stderr
    with pytest.raises(fumehood.PolicyError, match="--ek gpu=true"):
        async with environment({"gpus": 1}):
            pass


async def test_a_gpu_reaches_the_main_service(environment, workspace, write, monkeypatch):
    edits = ({"name": it, "containerEdits": {"env": [f"GPU{it}=on"]}} for it in "01")
    spec = {"cdiVersion": "0.6.0", "kind": "vendor.test/gpu", "devices": list(edits)}
    write({"cdi/gpu.json": json.dumps(spec)})
    monkeypatch.setenv("FUMEHOOD_CDI_DIRS", str(workspace / "cdi"))
    async with environment({"gpus": 1}, gpu=True) as it:
        assert (await it.exec("echo $GPU0.$GPU1")).stdout == "on.\n"
    own = {"services": {"main": {"gpus": [{"device_ids": ["1"]}]}}}
    write({"task/environment/docker-compose.yaml": json.dumps(own)})
    async with environment({"gpus": 1}, gpu=True) as it:
        assert (await it.exec("echo $GPU0.$GPU1")).stdout == ".on\n"


async def test_each_phase_has_its_network(environment, write, monkeypatch):
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name)
    closed = NetworkPolicy(network_mode="no-network")
    hosts = ["allowed.test", "api.test", "127.0.0.1"]
    listed = NetworkPolicy(network_mode="allowlist", allowed_hosts=hosts)
    with mocks.Tcp(b"hello\n") as server:
        allow = json.dumps([f"{it}.test:{server.port}" for it in ("allowed", "other")])
        pins = '{ "*.test" = "127.0.0.1" }'
        write(SERVICES | {"policy.toml": f"[network]\nallow = {allow}\nhosts = {pins}"})

        async def reached(service):
            script = f"bash -c 'head -1 </dev/tcp/%s/{server.port}'"
            names = ["allowed.test", "other.test", "api.test"]
            runs = (it.service_exec(script % name, service=service) for name in names)
            return [result.stdout == "hello\n" for result in await asyncio.gather(*runs)]

        async with environment(policy="policy.toml", network_policy=closed) as it:
            for phase, wanted in (
                (closed, [False, False, False]),
                (NetworkPolicy(), [True, True, False]),
                (listed, [True, False, False]),
                (closed, [False, False, False]),
            ):
                await it.set_network_policy(phase)
                assert await reached("main") == await reached("db") == wanted
                assert (await it.exec("cat </dev/tcp/db/80")).stdout == "from db\n"
