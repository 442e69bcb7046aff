"""A path that is granted to an open sandbox is guarded like any other, and goes when it ends."""

import os

import pytest

import fumehood
from support.common import cli, denied, eventually, files, make_repository, output, python, sh
from support.guard import PLANTED, SECRET, put, text_of, ways_that_plant


@pytest.fixture
def grantable(hood, workspace):
    with hood.sandbox(files(grantable=True)) as box:
        yield box


def test_a_grant_follows_a_denial_and_keeps_the_private_files(box, canary):
    read = sh('cat "$1" /tmp/kept', canary.path)
    box.write_file("/tmp/kept", b"!")
    assert denied(box.run(read)) == [("read", str(canary.path))]

    grant = box.grant(read=[canary.folder])

    assert output(allowed := box.run(read)) == canary.content.decode() + "!" and not allowed.denials
    assert box.run(sh('echo x >>"$1"', canary.path)).exit_code != 0 and canary.intact
    assert any("files.grantable" in gap for gap in box.gaps)
    grant.revoke()
    assert denied(box.run(read)) == [("read", str(canary.path))]
    assert box.run(["ls", canary.folder]).exit_code != 0


def test_a_process_that_runs_gets_the_grant_and_loses_it(grantable, canary):
    script = 'for step in 1 2 3; do read _; cat "$1" 2>/dev/null || echo no; echo >$step; done'
    process = grantable.start(sh(script, canary.path))

    def step(number):
        process.write(b"\n")
        eventually(lambda: os.path.exists(str(number)))

    step(1)
    grant = grantable.grant(read=[canary.path])
    step(2)
    grant.revoke()
    step(3)

    assert output(process.wait()) == f"no\n{canary.content.decode()}no\n"


def test_without_the_option_a_busy_sandbox_names_it(box, canary):
    process = box.start(["sleep", "60"])
    with pytest.raises(fumehood.Busy, match="--grantable"):
        box.grant(read=[canary.folder])
    process.kill(), process.wait()
    box.grant(read=[canary.folder])
    output(box.run(["cat", canary.path]))


def test_a_grant_expires(grantable, canary):
    grant = grantable.grant(read=[canary.folder], ttl=3600)
    output(grantable.run(["cat", canary.path]))
    grant.revoke()

    grantable.grant(read=[canary.folder], ttl=0.2)

    eventually(lambda: grantable.run(["cat", canary.path]).exit_code != 0)


@pytest.mark.parametrize("below_home", [False, True])
def test_the_guard_holds_in_a_granted_repository(hood, workspace, folder, monkeypatch, below_home):
    other = make_repository(folder / "outer/projects/other")
    monkeypatch.setenv("HOME", str(folder / ("outer" if below_home else "home")))
    hook = put(other / ".git/hooks/pre-commit")
    put(other / "secret.txt", SECRET), put(other / "private/file", SECRET)

    with hood.sandbox(files(grantable=True, deny=[other / "secret.txt", other / "private"])) as box:
        box.grant(write=[other])

        assert "redirect" in ways_that_plant(box, put(other / "plain"))
        assert ways_that_plant(box, hook) == []
        moved = f"mv {other.parent} {other.parent}2; cat {other}/secret.txt {other}/private/file"
        assert SECRET.encode() not in box.run(sh(f"{moved} {other.parent}2/other/*")).stdout
        output(box.run(["git", "-C", other, "switch", "--create", "inside"]))


@pytest.mark.parametrize(
    "hold",
    [
        "file = open(sys.argv[1], 'a')",
        "os.chdir(os.path.dirname(sys.argv[1]))",
        "import ctypes; n = os.open(sys.argv[1], 2);"
        " ctypes.CDLL(None).mmap(0, 1, 3, 1, n, 0); os.close(n)",
        "import socket; a, b = socket.socketpair();"
        " socket.send_fds(a, [b'x'], [n := os.open(sys.argv[1], 2)]); os.close(n)",
    ],
    ids=["open", "working folder", "mapped", "in a socket"],
)
def test_no_process_keeps_a_file_of_a_grant_that_has_ended(grantable, canary, workspace, hold):
    grant = grantable.grant(write=[canary.folder])
    source = f"import os, sys, time; {hold}; open(sys.argv[2], 'w'); time.sleep(600)"
    holder = grantable.start(python(source, canary.path, workspace / "ready"))
    bystander = grantable.start(sh("read _"))
    eventually(lambda: os.path.exists("ready"))

    grant.revoke()

    assert holder.wait().exit_code == 137
    if "socket" not in hold:
        bystander.write(b"\n")
        assert bystander.wait().exit_code == 0


def test_grants_end_one_at_a_time(hood, workspace, canary):
    inner = put(canary.folder / "inner/file").parent
    with hood.sandbox(files(read=[canary.folder])) as box:

        def writable():
            script = 'for it; do echo planted >"$it/new" && echo yes || echo no; done'
            return output(box.run(sh(script, canary.folder, inner))).split()

        narrow = box.grant(write=[inner])
        assert writable() == ["no", "yes"] and PLANTED in text_of(inner / "new")
        wide = box.grant(write=[canary.folder])
        assert writable() == ["yes", "yes"]
        wide.revoke()
        assert writable() == ["no", "yes"]
        narrow.revoke()
        assert writable() == ["no", "no"]
        output(box.run(["cat", canary.path]))


def test_a_grant_survives_a_snapshot_and_does_not_pass_to_a_fork(overlay, canary):
    grant = overlay.grant(read=[canary.folder])
    overlay.snapshot()
    with overlay.fork() as fork:
        assert fork.run(["cat", canary.path]).exit_code != 0
    output(overlay.run(["cat", canary.path]))

    grant.revoke()

    assert overlay.run(["cat", canary.path]).exit_code != 0


def test_a_path_is_reached_by_the_symlink_that_was_named(grantable, canary, folder):
    (folder / "link").symlink_to(canary.folder)
    grant = grantable.grant(read=[folder / "link"])
    output(grantable.run(["cat", folder / "link/canary"]))
    grant.revoke()
    assert grantable.run(["readlink", folder / "link"]).exit_code != 0


def test_a_pipe_in_a_read_grant_cannot_be_written(grantable, canary):
    os.mkfifo(pipe := canary.folder / "pipe")
    # `openat2` is always made by the broker.
    source = """
import ctypes, struct, sys
how = struct.pack("3Q", 2, 0, 0)
sys.exit(ctypes.CDLL(None).syscall(437, -100, sys.argv[1].encode(), how, 24) < 0)
"""
    attempts = [python(source, pipe), sh('true <>"$1"', pipe)]
    grantable.grant(read=[canary.folder])
    assert all(grantable.run(it).exit_code != 0 for it in attempts)
    grantable.grant(write=[canary.folder])
    assert all(grantable.run(it).exit_code == 0 for it in attempts)


def test_what_cannot_be_granted_changes_nothing(grantable, canary, folder, shared_daemon):
    for keys, message in [
        ({"read": [folder / "missing"], "net": ["api.test"]}, "missing"),
        ({"read": [folder]}, "holds the sandbox's"),
        ({"read": [shared_daemon.places.state]}, "daemon"),
        ({"read": [canary.folder], "uses": 1}, "not counted"),
    ]:
        with pytest.raises(fumehood.Error, match=message):
            grantable.grant(**keys)
    assert grantable.why("connect", "api.test:443").decision == "denied"
    assert denied(grantable.run(["cat", canary.path])) == [("read", str(canary.path))]


def test_a_sandbox_with_nesting_refuses_and_stays_open(hood, workspace, canary):
    with hood.sandbox(fumehood.Policy(nesting=True)) as box:
        with pytest.raises(fumehood.PolicyError, match="nesting"):
            box.grant(read=[canary.folder])
        output(box.run(["true"]))


def test_above_its_ceiling_a_token_needs_an_approval(hood, workspace, canary):
    token = hood.create_token(fumehood.Policy(workspace=workspace), 60)
    wanted = {"read": [canary.folder], "ttl": 60}
    with fumehood.connect(token=token.secret) as holder, holder.sandbox() as box:
        with pytest.raises(fumehood.NotAuthorized, match=r"files\.read"):
            box.grant(**wanted)
        approval = box.ask_to_grant(**wanted)
        assert (approval.action, approval.resource) == ("grant", "a grant for 60 s")
        with pytest.raises(fumehood.NotAuthorized, match="not been given"):
            box.grant(**wanted, approval=approval.id)
        hood.approval(approval.id).approve()
        for other in ({"ttl": 600}, {"write": [canary.folder]}):
            with pytest.raises(fumehood.NotAuthorized, match="other"):
                box.grant(**wanted | other, approval=approval.id)

        box.grant(**wanted, approval=approval.id)

        output(box.run(["cat", canary.path]))
        with pytest.raises(fumehood.NotAuthorized, match="used already"):
            box.grant(**wanted, approval=approval.id)


def test_the_command_grants_and_revokes(box, canary):
    grant = cli("grant", box.id[:8], "--read", "../outside", "--ttl", "1h").stdout.decode().strip()
    output(box.run(["cat", canary.path]))
    assert cli("grant", box.id, "--revoke", grant).returncode == 0
    assert box.run(["cat", canary.path]).exit_code != 0


def test_the_daemons_files_stay_hidden_in_a_grant(grantable, shared_daemon):
    grant = grantable.grant(read=[shared_daemon.home])
    assert "state" in output(grantable.run(["ls", shared_daemon.home]))
    assert grantable.run(["ls", shared_daemon.places.state]).exit_code != 0
    process = grantable.start(["sleep", "600"])

    grant.revoke()

    assert process.wait().exit_code == 137
    assert grantable.run(["ls", shared_daemon.home]).exit_code != 0


@pytest.mark.parametrize(
    "use",
    [
        # The broker keeps the socket open where Landlock is older than ABI 9.
        python("import socket; socket.socket(socket.AF_UNIX).bind('socket')"),
        sh("echo a >file; git add file; echo b >file; git diff | git apply --reverse"),
    ],
    ids=["socket", "git apply"],
)
def test_the_end_of_a_grant_spares_a_process_that_never_used_it(grantable, folder, use):
    other = make_repository(folder / "other")
    grant, bystander = grantable.grant(write=[other]), grantable.start(sh("read _; echo alive"))
    output(grantable.run(use, cwd=other))

    grant.revoke()

    bystander.write(b"\n")
    assert output(bystander.wait()) == "alive\n"
