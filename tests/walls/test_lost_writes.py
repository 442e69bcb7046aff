"""A write that does not reach the host is reported, and ordinary work gets no such report."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fumehood
from support.common import FUMEHOOD, denied, files, git, make_repository, need, output, python, sh


@pytest.fixture(params=["home/app", "home/src/app", "/tmp", "/tmp/src"])
def project(request, folder, monkeypatch):
    """A repository whose parent is private inside."""
    (folder / "home").mkdir()
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        places = {"/tmp": Path(temporary), "/tmp/src": Path(temporary, "app")}
        path = make_repository(places.get(request.param, folder / request.param))
        monkeypatch.setenv("HOME", str(folder / "home"))
        monkeypatch.chdir(path)
        yield path


def test_a_worktree_beside_the_workspace_is_reported_with_advice_that_works(hood, project):
    beside = project.with_name(f"{project.name}-topic")
    # From a file, so that the command line does not name the path.
    (project / "add").write_text(f"git worktree add -q --detach ../{beside.name}")

    lost = hood.run(["sh", "add"])

    [denial] = lost.denials
    assert (lost.exit_code, denial.target, denial.reason) == (0, str(beside), "write_not_kept")
    assert denial.advice.startswith("create it on the host") and not beside.exists()
    assert shlex.split(denial.advice)[-2:] == ["--write", str(beside)]

    git("worktree", "prune")
    beside.mkdir()
    try:
        kept = hood.run(["sh", "add"], files(write=[beside]))
        assert (output(kept), kept.denials) == ("", []) and (beside / "README").exists()
    finally:
        subprocess.run(["rm", "-r", beside], check=True)


def test_a_file_beside_the_workspace_is_reported_and_recorded(hood, project):
    with hood.sandbox() as box:
        result = box.run(sh("echo x >../out.tmp; mv ../out.tmp ../out.txt"))
        assert denied(result) == [("write", str(project.with_name("out.txt")))]
        assert "write_not_kept" in {it.reason for it in box.events()}


def test_only_a_removal_that_succeeds_ends_the_report(hood, project):
    script = "mkdir ../out; echo x >../out/f; $1 ../out; true"
    assert denied(hood.run(sh(script, "rmdir"))) == [("write", str(project.with_name("out")))]
    assert denied(hood.run(sh(script, "rm -r"))) == []


def test_a_lost_write_is_reported_when_the_command_is_killed(hood, project):
    result = hood.run(sh("echo x >../out; kill -KILL $$"))
    assert ("write", str(project.with_name("out"))) in denied(result)


def test_temporary_files_and_caches_are_not_reported(hood, project):
    (Path.home() / ".cache/tool").mkdir(parents=True)
    script = """mktemp -d; echo x >/tmp/log; mkdir -p ~/go/pkg ~/.npm; touch ~/.viminfo
        git init -q $(mktemp -d)/clone; touch ../brief; rm ../brief
        touch ~/.cache/tool/a || { mkdir -p ~/.cache/tool; touch ~/.cache/tool/a; }"""
    result = hood.run(sh(script))
    assert (result.exit_code, result.denials) == (0, [])


def test_the_users_own_files_in_the_home_folder(hood, workspace):
    script = sh("echo x >~/notes.txt; git config --global a.b c")
    expected = [("write", str(Path.home() / name)) for name in ("notes.txt", ".gitconfig")]
    assert denied(hood.run(script)) == expected
    assert denied(hood.run(script, fumehood.Policy(home="lost-writes"))) == []


def test_each_client_reports_a_denied_write_after_a_success(box, canary):
    script = f"exec 2>&-; cat {canary.path}; echo x >{canary.folder}/new; true"
    clients = [
        [*FUMEHOOD, "run", "--", "sh"],
        [*FUMEHOOD, "exec", box.id, "--", "sh"],
        [Path(sys.executable).with_name("fumehood-sh")],
    ]
    for client in clients:
        ran = subprocess.run([*client, "-c", script], input="", capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (
            0,
            f"fumehood: denied write of {canary.folder}/new (outside the policy); "
            f"allow it with --write {canary.folder}\n",
        )


def test_denied_reads_do_not_crowd_out_a_write(hood, workspace, canary):
    paths = [canary.folder / str(number) for number in range(101)]
    for path in paths:
        path.touch()
    result = hood.run(sh('cat "$@"; touch "$1"', *paths))
    assert ("write", str(paths[0])) in denied(result)


def test_reading_a_read_only_workspace_is_quiet(hood, workspace):
    (make_repository(workspace) / "module.py").touch()
    policy = fumehood.Policy(mode="read-only")

    for argv in (["git", "status"], python("import module")):
        result = hood.run(argv, policy)
        assert (result.exit_code, result.denials) == (0, [])
    assert denied(hood.run(["git", "add", "-A"], policy)) == [
        ("write", str(workspace / ".git/index.lock"))
    ]


@pytest.mark.parametrize("project", ["home/app"], indirect=True)
def test_a_write_that_an_inner_sandbox_refuses_is_not_lost(hood, project):
    def run(bind):
        argv = [need("bwrap"), "--unshare-user", bind, "/", "/", *sh("echo x >../beside")]
        return hood.run(argv, fumehood.Policy(nesting=True))

    refused, lost = run("--ro-bind"), run("--bind")

    assert refused.exit_code != 0 and not refused.denials
    assert [it.reason for it in lost.denials] == ["write_not_kept"]
