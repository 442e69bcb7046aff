"""SWE-ReX's own tests are not in its package, so these cover the same ground."""

import asyncio

import pytest
from swerex import exceptions
from swerex.deployment.config import get_deployment
from swerex.runtime.abstract import (
    BashAction,
    BashInterruptAction,
    CloseBashSessionRequest,
    Command,
    CreateBashSessionRequest,
    ReadFileRequest,
    UploadRequest,
    WriteFileRequest,
)

from fumehood.integrations.swerex import FumehoodDeploymentConfig


@pytest.fixture(scope="module")
def runtime(base, hood):
    """In an image without Python. As in SWE-agent, each call has another event loop."""
    deployment = get_deployment(FumehoodDeploymentConfig(image="base"))
    asyncio.run(deployment.start())
    assert asyncio.run(deployment.is_alive())
    runtime = deployment.runtime
    yield runtime
    asyncio.run(deployment.stop())
    assert hood.sandboxes() == [] and not asyncio.run(runtime.is_alive())
    with pytest.raises(exceptions.DeploymentNotStartedError):
        _ = deployment.runtime


@pytest.fixture
async def run(runtime):
    await runtime.write_file(WriteFileRequest(path="/rc", content="PS1=other; FROM_RC=yes"))
    await runtime.create_session(CreateBashSessionRequest(startup_source=["/rc"]))
    yield lambda command, **keys: runtime.run_in_session(
        BashAction(command=command, **{"timeout": 30} | keys)
    )
    await runtime.close_session(CloseBashSessionRequest())


async def test_a_session_keeps_its_state_and_takes_any_text(run):
    text = "a\tb!c 'é' \\ " + "x" * 20000
    assert (await run(f"cd /opt\n# note\nA=(1 2)\ncat >file <<'END'\n{text}\nEND")).output == ""
    assert (await run("echo $PWD ${A[1]} $FROM_RC; cat file")).output == f"/opt 2 yes\n{text}\n"
    assert "PS1=" in (await run("set")).output
    assert (await run("(exit 3)", check="silent")).exit_code == 3
    with pytest.raises(exceptions.NonZeroExitCodeError):
        await run("false")
    with pytest.raises(exceptions.BashIncorrectSyntaxError):
        await run("(a")


async def test_checking_the_syntax_runs_nothing_on_the_host(run, workspace):
    await run(f"\nSOUNIQUEEOF\nmkdir -p {workspace}/made\n#", check="silent")
    assert (await run(f"ls {workspace}")).output == "made\n"
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize("start", ["", "$SIG{INT} = q(IGNORE);"])
async def test_a_late_command_can_be_interrupted(runtime, run, start):
    command = f"perl -e '{start} $| = 1; print q(ready); sleep 300'"
    await run(command, expect=["ready"], check="ignore")
    with pytest.raises(exceptions.CommandTimeoutError):
        await run("", is_interactive_command=True, timeout=0.1)
    await runtime.run_in_session(BashInterruptAction())
    assert (await run("echo next")).output.startswith("next\n")


async def test_an_interactive_program(run):
    await run("PS1='in> ' dash", is_interactive_command=True, expect=["in> "])
    assert (await run("echo $0", is_interactive_command=True, expect=["in> "])).output == "dash"
    await run("exit\n", is_interactive_quit=True)
    assert (await run("echo $0")).output == "bash\n"


async def test_commands_and_files(runtime, write):
    write({"tools/bin/a": "tool"})
    await runtime.upload(UploadRequest(source_path="tools", target_path="/root/tools"))
    assert (await runtime.read_file(ReadFileRequest(path="/root/tools/bin/a"))).content == "tool"
    done = await runtime.execute(
        Command(command="cat a; echo $B >&2", shell=True, cwd="/root/tools/bin", env={"B": "b"})
    )
    assert (done.stdout, done.stderr, done.exit_code) == ("tool", "b\n", 0)
    for command, error in (
        (Command(command=["sleep", "300"], timeout=0.1), exceptions.CommandTimeoutError),
        (Command(command="false", check=True), exceptions.NonZeroExitCodeError),
        (Command(command="missing"), FileNotFoundError),
    ):
        with pytest.raises(error):
            await runtime.execute(command)
    with pytest.raises(exceptions.SessionDoesNotExistError):
        await runtime.run_in_session(BashAction(command="true", session="other"))
