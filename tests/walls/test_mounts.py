"""`files.mounts`: what holds for a grant holds for a mount at another path."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest

import fumehood
from support.common import cli, denied, files, git, make_repository, output, sh
from support.image_folder import image_folder


def mount(source, target, *, write=False):
    return {"source": source, "target": target, "write": write}


@pytest.fixture
def data(folder, workspace):
    (data := folder / "data").mkdir()
    (data / "a.txt").write_text("text\n")
    return data


@pytest.mark.parametrize("target", ["/logs", "/tmp/x/y", "/tmp", "/etc/app", "/workspace"])
def test_a_folder_is_read_only_unless_it_says_write(hood, data, target):
    script = sh('cat "$1/a.txt"; test ! -e "$2"; echo new > "$1/b"', target, data)

    refused = hood.run(script, files(mounts=[mount(data, target)]))
    assert refused.stdout == b"text\n" and not (data / "b").exists()
    assert ("write", f"{target}/b") in denied(refused)

    written = hood.run(script, files(mounts=[mount(data, target, write=True)]))
    assert output(written) == "text\n" and (data / "b").read_text() == "new\n"
    assert all(action != "write" for action, _ in denied(written))


def test_the_advice_for_a_read_only_mount_works(data):
    flags, command = ["--mount", "../data:/d"], ["--", *sh("echo new > /d/a.txt")]
    advice = cli("run", *flags, *command, text=True).stderr.partition("allow it with ")[2]

    assert (data / "a.txt").read_text() == "text\n"
    assert cli("run", *flags, *shlex.split(advice), *command).returncode == 0
    assert (data / "a.txt").read_text() == "new\n"


def test_files_and_folders_in_an_image(hood, data, folder, scratch):
    image = image_folder(scratch)
    (logs := folder / "logs").mkdir()
    (folder / "note").touch()
    (logs / "in").mkdir()
    mounts = [
        mount(logs, "/logs/agent", write=True),
        mount(data, "/logs/agent/in"),
        # /lib is a symlink.
        mount(folder / "note", "/lib/note", write=True),
    ]
    script = "cp /logs/agent/in/a.txt /logs/agent; echo x > /usr/lib/note; ! mv /logs /moved"
    output(
        hood.run(sh(script), fumehood.Policy(image=image, mode="empty", files={"mounts": mounts}))
    )

    assert (logs / "a.txt").read_text() == "text\n" and (folder / "note").read_text() == "x\n"


@pytest.mark.parametrize("by", ["source", "above", "target"])
def test_deny_and_protect_match_by_either_path(hood, data, by):
    (data / "keys").mkdir()
    for name in ("b.pem", "keys/c"):
        (data / name).write_text("dummy\n")
    top = {"source": data, "above": f"{data.parent}/**", "target": "/tmp/x/d"}[by]
    mounts = [mount(data, "/tmp/x/d", write=True)]
    guarded = files(mounts=mounts, deny=[f"{top}/*.pem", f"{top}/keys"], protect=[f"{top}/*.txt"])
    script = sh("cd /tmp/x/d; mv /tmp/x /tmp/y; cat b.pem; cat keys/c; ls keys; echo 1 >> a.txt")

    result = hood.run(script, guarded)
    assert result.stdout == b"" and (data / "a.txt").read_text() == "text\n"
    assert {("read", "/tmp/x/d/b.pem"), ("write", "/tmp/x/d/a.txt")} <= set(denied(result))
    assert output(hood.run(script, files(mounts=mounts))) == "dummy\ndummy\nc\n"
    with hood.sandbox(guarded) as box:
        assert box.why("read", "/tmp/x/d/b.pem").decision == "denied"
        assert box.why("read", "/tmp/x/d/a.txt").rule == "files.mounts"


def test_the_daemons_state_stays_hidden(own_daemon, folder, data, monkeypatch):
    monkeypatch.chdir(data)
    (state := folder / "state").mkdir()
    (state / "seen").touch()
    own = type(own_daemon)(state / "daemon")
    monkeypatch.setenv("FUMEHOOD_HOME", str(own.home))
    try:
        listed = cli(
            "run", "--mount", f"{state}:/s:rw", "--", *sh("ls /s/seen; ls /s/daemon/state")
        )
        refused = cli("run", "--mount", f"{own.places.state}:/s", "--", "true")
    finally:
        own.stop()
    assert listed.stdout == b"/s/seen\n" and listed.returncode != 0
    assert b"belongs to the daemon" in refused.stderr


def test_a_mounted_repository_is_guarded(hood, data):
    make_repository(data)
    git("config", "core.hooksPath", data / "checks", cwd=data)
    (data / "checks").mkdir()
    policy = files(mounts=[mount(data, "/app", write=True)])

    output(hood.run(sh("cd /app; touch new; git add new; git commit -qm New"), policy))
    for name in (".git/hooks/pre-commit", "checks/pre-commit"):
        result = hood.run(sh('echo x > "/app/$1"', name), policy)
        assert not (data / name).exists()
        granted = result.denials[0].advice.removeprefix("allow it with --write ")
        lifted = files(mounts=[mount(data, "/app", write=True)], write=[granted])
        output(hood.run(sh('echo x > "/app/$1"', name), lifted))


def test_a_git_file_must_lead_to_the_same_repository_on_the_host(hood, data):
    make_repository(data)
    policy = files(mounts=[mount(data, "/app", write=True)])
    for name, named in (("near", "../.git"), ("far", "/app/.git")):
        hood.run(sh('mkdir "/app/$1"; echo "gitdir: $2" > "/app/$1/.git"', name, named), policy)

    assert (data / "near/.git").exists() and not (data / "far/.git").exists()


@pytest.mark.parametrize("part", [".", "part"])
def test_the_workspace_is_guarded_at_another_path_too(hood, workspace, part):
    (workspace / "part/checks").mkdir(parents=True)
    (workspace / "part/source").touch()
    make_repository(workspace)
    git("config", "core.hooksPath", "part/checks")
    (workspace / "part/.env").write_text("KEY=dummy\n")
    inside = os.path.normpath(f"/app/{os.path.relpath('part', part)}")
    script = f"cd {inside}; cat .env; echo x > .envrc; echo x > checks/pre-commit; echo x > source"
    mounts = [mount(part, "/app", write=True)]

    assert hood.run(sh(script), files(mounts=mounts)).stdout == b""
    assert sorted(os.listdir("part")) == [".env", "checks", "source"]
    assert not os.listdir("part/checks") and Path("part/source").read_text() == "x\n"
    assert b"dummy" in hood.run(sh(script), files(mounts=mounts, read=["part/.env"])).stdout


def test_a_source_in_the_workspace_keeps_its_path(hood, workspace):
    (workspace / "a/b").mkdir(parents=True)

    assert hood.run(["mv", "a", "c"], files(mounts=[mount("a/b", "/b", write=True)])).exit_code
    output(hood.run(["mv", "a", "c"]))


def test_a_symlink_made_in_a_mount_cannot_widen_a_later_one(hood, data, canary):
    output(
        hood.run(
            ["ln", "-s", canary.folder, "/d/link"], files(mounts=[mount(data, "/d", write=True)])
        )
    )

    for policy in (files(read=[data / "link"]), files(mounts=[mount(data / "link", "/e")])):
        with pytest.raises(fumehood.PolicyError, match="a symlink that a command could have made"):
            hood.run(["true"], policy)


@pytest.mark.parametrize(
    ("mounts", "message"),
    [
        ([("missing", "/m")], "does not exist"),
        ([("..", "/m")], "cannot be guarded there"),
        ([(".git", "/m")], "part of a git repository"),
        ([(".git/hooks", "/m")], "part of a git repository"),
        ([("/dev/null", "/m")], "is a device"),
        ([("../data", "/proc/m")], "has its own"),
        ([("../data", "/etc")], "is in the way of"),
        ([("../data", "/usr/fumehood-test")], "must be there as a folder"),
        ([("../data", "/m"), (".", "/m")], "two mounts"),
        ([(".", "/m"), ("../data", "/m/.git")], "part of a git repository"),
    ],
)
def test_what_cannot_be_mounted_or_guarded_is_refused(hood, workspace, data, mounts, message):
    make_repository(workspace)
    with pytest.raises(fumehood.PolicyError, match=message):
        hood.run(["true"], files(mounts=[mount(*it) for it in mounts]))


def test_a_mount_is_no_way_round_an_overlay(hood, data):
    def policy(source):
        return fumehood.Policy(mode="overlay", files={"mounts": [mount(source, "/m", write=True)]})

    output(hood.run(["touch", "/m/new"], policy(data)))
    with pytest.raises(fumehood.PolicyError, match="round the overlay"):
        hood.run(["true"], policy("."))


def test_renaming_a_private_folder_does_not_take_a_grant_out_of_the_guard(hood, workspace):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        (held := Path(top, "held")).mkdir()
        (held / "a.pem").write_text("dummy")
        script = sh('mv "$1" /tmp/moved; cat /tmp/moved/held/a.pem', top)

        assert output(hood.run(script, files(read=[held]))) == "dummy"
        for policy in (files(read=[held], deny=[f"{held}/*.pem"]), files(write=[held])):
            result = hood.run(script, policy)
            assert result.stdout == b"" and ("write", top) in denied(result)
