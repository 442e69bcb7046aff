"""Each event of the audit has a reason code."""

import socket

import pytest

import fumehood
from fumehood._base.reasons import Reason
from support.common import python, sh


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ('cat "$CANARY"', Reason.OUTSIDE_POLICY),
        ("touch /usr/made", Reason.READ_ONLY),
        ("chmod 600 /dev/null", Reason.IMMUTABLE),
        ("cat denied", Reason.POLICY_PATTERN),
        ("cat .env", Reason.SECRET_FILE),
        ("touch .envrc", Reason.AUTORUN_FILE),
        ("unshare --user true", Reason.SECCOMP),
    ],
)
def test_a_denial_has_its_reason(hood, workspace, canary, script, reason):
    (workspace / ".env").write_text("TOKEN=dummy\n")
    (workspace / "denied").touch()
    script = script.replace("$CANARY", str(canary.path))

    result = hood.run(sh(script), policy=fumehood.Policy(files={"deny": ["denied"]}))

    assert {denial.reason for denial in result.denials} == {reason}


def test_a_read_only_workspace_and_the_exec_allowlist(hood, workspace):
    def reasons(script, **keys):
        return {it.reason for it in hood.run(sh(script), policy=fumehood.Policy(**keys)).denials}

    assert reasons("touch made", mode="read-only") == {Reason.READ_ONLY_WORKSPACE}
    assert reasons("/bin/ls", exec={"allow": ["sh"]}) == {Reason.EXEC_ALLOWLIST}


def test_a_folder_may_be_setgid_but_not_setuid(box):
    setgid, setuid = (box.run(sh("mkdir -p shared; chmod $1+s shared", it)) for it in "gu")

    assert (setgid.denials, setgid.exit_code) == ([], 0)
    assert [it.reason for it in setuid.denials] == [Reason.SECCOMP]


def test_a_socket_of_the_hosts(hood, workspace):
    source = "import socket; socket.socket(socket.AF_UNIX).connect('listening')"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("listening")
        server.listen()
        result = hood.run(python(source))

    assert Reason.HOST_SOCKET in {denial.reason for denial in result.denials}


def test_why_gives_the_reason(box, workspace, canary):
    assert box.why("write", workspace / "new").reason == Reason.GRANTED
    assert box.why("read", canary.path).reason == Reason.OUTSIDE_POLICY
