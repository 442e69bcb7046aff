"""Tasks that were written for Inspect's Docker provider, run with `--sandbox fumehood`."""

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, sandbox

import fumehood
from fumehood.integrations import inspect_tasks
from fumehood.integrations.inspect_ai import FumehoodEnvironment

pytestmark = pytest.mark.usefixtures("base")
DOCKERFILE = "FROM base\nWORKDIR /app\nRUN echo built >made\n"
COMPOSE = """
services:
  db:
    image: base
    command: perl -MIO::Socket::INET -e '$$s = IO::Socket::INET->new(LocalPort => 80, Listen => 9);
      while ($$c = $$s->accept) { print $$c "from db"; close $$c }'
    healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/localhost/80"]}
    volumes: [data:/data]
  agent:
    build: .
    command: tail -f /dev/null
    environment: {WHO: "${SAMPLE_METADATA_WHO_ASKS}"}
    x-default: true
volumes: {data: {}}
"""


def evaluate(script, declared="docker", samples=(), chosen="fumehood"):
    """What the script printed in each sample's default sandbox."""

    @solver
    def run():
        async def solve(state, generate):
            state.store.set("said", (await sandbox().exec(["bash", "-c", script])).stdout)
            return state

        return solve

    task = inspect_ai.Task(list(samples) or [Sample("Go.")], solver=run(), sandbox=declared)
    [log] = inspect_ai.eval(task, model="mockllm/model", sandbox=chosen, display="none")
    if log.error:
        raise fumehood.Error(log.error.message)
    return [it.store["said"] for it in log.samples]


def test_a_dockerfile_beside_the_task_is_built(hood, write):
    write({"Dockerfile": DOCKERFILE})
    samples = [Sample("Go.", files={"given": "gift"})]
    assert evaluate("pwd; cat made given", samples=samples) == ["/app\nbuilt\ngift"]
    assert hood.sandboxes() == []


@pytest.mark.parametrize(("file", "decision"), [("Dockerfile", "denied"), ("a.yaml", "allowed")])
async def test_only_a_compose_file_gets_the_internet(write, file, decision):
    write({"Dockerfile": DOCKERFILE, "a.yaml": "services: {default: {image: base}}"})
    found = await FumehoodEnvironment.sample_init("task", file, {})
    event = await found["default"].box.why("connect", "example.test:443")
    await FumehoodEnvironment.sample_cleanup("task", file, found, False)
    assert event.decision == decision


def test_services_metadata_and_the_default(hood, write):
    write({"Dockerfile": DOCKERFILE, "compose.yaml": COMPOSE})
    samples = [Sample("Go.", metadata={"who asks": it}) for it in ("$one", 2)]
    said = evaluate('echo "$WHO. $(cat made - </dev/tcp/db/80)"', samples=samples)
    assert said == ["$one. built\nfrom db\n", "2. built\nfrom db\n"]
    assert hood.sandboxes() == [] and not hood.volumes()


def test_the_file_that_a_task_names_comes_before_one_beside_it(write):
    own = "services: {default: {image: base, working_dir: /named}}"
    write({"Dockerfile": DOCKERFILE, "env/odd.yaml": own})
    assert evaluate("pwd", ("docker", "env/odd.yaml")) == ["/named\n"]
    assert evaluate("pwd", None, chosen=("fumehood", "Dockerfile")) == ["/app\n"]


def test_a_file_can_include_another_of_its_package_and_no_other(write):
    shared = "services: {default: {image: base}}"
    write({"evals/shared.yaml": shared, "evals/a/compose.yaml": "include: [../shared.yaml]"})
    with pytest.raises(fumehood.PolicyError, match="outside the task's folder"):
        inspect_tasks.load("task", "evals/a/compose.yaml", {})
    write({"evals/__init__.py": ""})
    assert list(inspect_tasks.load("task", "evals/a/compose.yaml", {}).services) == ["default"]


def test_objects_for_a_task_and_for_a_sample(write):
    write({"Dockerfile": DOCKERFILE})
    service = {"image": "base", "environment": {"A": "$$a é"}}
    config = ComposeConfig(services={"default": service})
    built = ComposeConfig(services={"default": {"build": {"context": "."}}})
    samples = [Sample("Go."), Sample("Go.", sandbox=("docker", built))]
    said = evaluate('echo "$A" $PWD', ("docker", config), samples)
    assert said == ["$a é /\n", " /app\n"]


def test_docker_without_a_file_means_its_default_image(workspace):
    assert evaluate("pwd; id -u") == ["/\n0\n"]
    assert evaluate("pwd", None, [Sample("Go.", sandbox="docker")]) == ["/\n"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"declared": ("docker", "missing.yaml")}, "no file"),
        ({"declared": ("k8s", "values.yaml")}, "without its image"),
        ({"samples": [Sample("Go.", sandbox=("docker", "values.yaml"))]}, "without its image"),
        (
            {
                "samples": [Sample("Go.", sandbox=("docker", "a-compose.yaml"))],
                "chosen": ("fumehood", "policy.toml"),
            },
            "FUMEHOOD_TASK_POLICY",
        ),
        ({"declared": ("docker", "a-compose.yaml")}, "no service is the default"),
        ({"declared": ("docker", "local.yaml")}, "no image 'absent' is stored"),
        ({"declared": ("docker", "mount.yaml")}, "could write to"),
    ],
)
def test_what_cannot_run_as_it_was_meant_is_an_error(hood, write, options, cause):
    write(
        {
            "values.yaml": "",
            "policy.toml": "",
            "a-compose.yaml": "services: {other: {image: base}}",
            "local.yaml": "services: {default: {image: absent, x-local: true}}",
            "mount.yaml": "services: {default: {image: base, volumes: ['.:/task']}}",
        }
    )
    with pytest.raises(fumehood.Error, match=cause):
        evaluate("true", **options)
    assert hood.sandboxes() == []


def test_a_local_image_under_the_users_policy(hood, workspace, write, monkeypatch):
    own = "services: {default: {image: mine, x-local: true}}"
    write({"Dockerfile": DOCKERFILE, "compose.yaml": own, "policy.toml": 'env.set.A = "set"'})
    hood.build_image(workspace, tag="mine")
    monkeypatch.setenv("FUMEHOOD_TASK_POLICY", "policy.toml")
    assert evaluate("echo $A; cat made") == ["set\nbuilt\n"]
