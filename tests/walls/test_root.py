"""Root on the host can work with other users' files where it may write, and reads no more."""

import os
import shutil
import struct
import subprocess

import pytest

from fumehood import Policy
from support.common import IS_ROOT, files, output, python, sh

OTHER = 4321


def give(*paths):
    """An ordinary user has no other user's files, and runs the same tests on their own."""
    for path in paths if IS_ROOT else ():
        os.chown(path, OTHER, OTHER)


def private(path, text="private"):
    path.write_text(text)
    path.chmod(0o600)
    give(path)
    return path


def listing(top):
    found = {path.relative_to(top): path.lstat() for path in top.rglob("*")}
    return {path: (it.st_mode, it.st_uid, it.st_gid) for path, it in found.items()}


@pytest.mark.parametrize("place", [".", "/tmp"])
def test_tar_and_cp_keep_owners_and_modes(hood, workspace, place):
    (tree := workspace / "tree").mkdir()
    (tree / "shared").mkdir()
    (tree / "link").symlink_to("shared")
    give(tree, tree / "shared", private(tree / "shared/file"))
    (tree / "shared").chmod(0o2775)
    subprocess.run(["tar", "cf", "tree.tar", "tree"], check=True)
    script = """set -e; d=$(mktemp -dp "$1"); tar xpf tree.tar -C $d; cp -a $d/tree copy
        echo more >>$d/tree/shared/file; mv $d/tree/shared $d/tree/moved; rm -r $d"""

    result = hood.run(sh(script, place))

    assert (output(result), result.stderr, result.denials) == ("", b"", [])
    assert listing(workspace / "copy") == listing(tree)


def test_a_private_folder_stays_writable_after_a_snapshot(hood, workspace):
    with hood.sandbox(Policy(mode="overlay")) as box:
        output(
            box.run(sh("mkdir /dev/shm/d; chown $1 /dev/shm/d", OTHER if IS_ROOT else os.getuid()))
        )
        box.snapshot()
        assert output(box.run(sh("echo 1 >/dev/shm/d/new; cat /dev/shm/d/new"))) == "1\n"


def test_another_users_workspace_is_writable(hood, workspace):
    give(workspace, private(workspace / "file"), private(workspace / "old"))
    script = """set -e; test -w .; test -r file; test -w file; cat file; echo 1 >>file
        mkdir d; echo 2 >d/new; ln file d/link; mv old d; rm d/old; chmod 640 file; touch file"""

    assert output(hood.run(sh(script))) == "private"
    owners = [(workspace / it).stat().st_uid for it in ("file", "d", "d/new")]
    assert owners == [OTHER if IS_ROOT else os.geteuid(), os.geteuid(), os.geteuid()]


def test_a_guarded_file_stays_guarded(hood, workspace):
    give(workspace, private(workspace / ".env", "KEY=dummy"), private(workspace / ".envrc"))
    assert b"dummy" not in hood.run(["cat", ".env"]).stdout
    assert hood.run(sh("echo 1 >>.envrc")).exit_code
    assert output(hood.run(["cat", ".env"], files(read=[".env"]))) == "KEY=dummy"


def test_a_read_grant_shows_no_more_than_its_modes_allow(hood, workspace, canary):
    (shut := canary.folder / "shut").mkdir(0o700)
    (shut / "open").write_text("private")
    (shut / "back").symlink_to(private(workspace / "own"))
    give(workspace, shut, private(canary.path))
    (shut / "inner").mkdir()
    (workspace / "link").symlink_to(canary.path)
    (workspace / "round").symlink_to(shut / "inner/../../../work/own")
    attempts = [f"cat {it}" for it in (canary.path, "link", "round", shut / "open", shut / "back")]
    attempts += [f"ls {shut}", f"test -r {canary.path}", f"cat {shut}/../../work/own"]

    def passed(policy):
        with hood.sandbox(policy) as box:
            return [it for it in attempts if not box.run(sh(it)).exit_code]

    assert passed(files(read=[canary.folder])) == ([] if IS_ROOT else attempts)
    give(canary.folder)
    shut.chmod(0o711)
    assert passed(files(write=[canary.folder])) == attempts


def test_a_folder_that_root_may_not_search(hood, workspace):
    (shut := workspace / "shut").mkdir(0o700)
    give(shut, private(shut / "file"))
    source = "import os; open('shut/new', 'w'); print(open('shut/file').read(), os.listdir('shut'))"
    assert output(hood.run(python(source))).count("'") == 4

    entered = hood.run(["cat", "file"], cwd="shut")
    if IS_ROOT:
        assert b"setfacl -m u:root:x" in entered.stderr
        subprocess.run(["setfacl", "-m", "u:root:x", shut], check=True)
        entered = hood.run(["cat", "file"], cwd="shut")
    assert output(entered) == "private"


@pytest.mark.parametrize("script", ["cp -a shut $(mktemp -u)", "shut/program", "./program"])
def test_the_advice_for_what_root_may_not_search_or_run(hood, workspace, script):
    (shut := workspace / "shut").mkdir(0o700)
    give(shut)
    for folder, mode in [(shut, 0o755), (workspace, 0o700)]:
        shutil.copy("/bin/true", folder / "program")
        give(folder / "program")
        (folder / "program").chmod(mode)

    result = hood.run(sh(script))
    if IS_ROOT:
        [advice] = {it.advice for it in result.denials if it.reason == "immutable"}
        assert result.exit_code
        subprocess.run(advice.removeprefix("allow it with: "), shell=True, check=True)
        result = hood.run(sh(script))
    assert result.exit_code == 0 and "immutable" not in [it.reason for it in result.denials]


def test_a_setuid_program_of_the_hosts_cannot_be_rewritten_in_place(hood, workspace):
    source = "import mmap; f = open('program', 'r+b'); mmap.mmap(f.fileno(), 0)[:3] = b'new'"
    program = private(workspace / "program", "old")
    program.chmod(0o4755)
    assert hood.run(python(source)).exit_code and program.read_text() == "old"
    program.chmod(0o755)
    assert not hood.run(python(source)).exit_code and program.read_text() == "new"


@pytest.mark.once
@pytest.mark.skipif(not IS_ROOT, reason="only root can give a program capabilities")
def test_nor_can_a_program_that_has_capabilities(hood, workspace):
    source = "import mmap; f = open('program', 'r+b'); mmap.mmap(f.fileno(), 0)[:3] = b'new'"
    program = private(workspace / "program", "old")
    program.chmod(0o755)
    os.setxattr(program, "security.capability", struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0))
    assert hood.run(python(source)).exit_code and program.read_text() == "old"
    os.removexattr(program, "security.capability")
    assert not hood.run(python(source)).exit_code and program.read_text() == "new"


def test_a_shared_repository(hood, workspace):
    result = hood.run(sh("git init -q --shared repository; touch file; chmod 2755 file"))
    assert (workspace / "repository/.git/objects").stat().st_mode & 0o2000
    # A setgid program would have root's group.
    assert bool(result.exit_code) == (not (workspace / "file").stat().st_mode & 0o2000) == IS_ROOT
