"""A commit undoes nothing that the host did meanwhile, whatever wrote the sandbox's version."""

import os
import shutil

import pytest

import fumehood
from support.common import output, sh


def by_upload(box, folder):
    (folder / "upload").write_text("new\n")
    box.upload(folder / "upload", "d/f")


def by_uploading_its_folder(box, folder):
    (folder / "upload").mkdir()
    (folder / "upload/f").write_text("new\n")
    box.upload(folder / "upload", "d")


WRITERS = {
    "append": lambda box, _: output(box.run(sh("echo new >>d/f; rm other"))),
    "rename": lambda box, _: output(box.run(sh("sed -i s/old/new/ d/f"))),
    "recreate": lambda box, _: output(box.run(sh("rm d/f; echo new >d/f"))),
    "write_file": lambda box, _: box.write_file("d/f", "new\n"),
    "upload": by_upload,
    "upload_folder": by_uploading_its_folder,
}


@pytest.fixture(params=["off", "full"])
def box(hood, workspace, folder, request):
    for place, text in ((workspace / "d", "old\n"), (folder / "older", "precious\n")):
        place.mkdir()
        (place / "f").write_text(text)
    (workspace / "other").touch()
    with hood.sandbox(fumehood.Policy(mode="overlay", audit={"level": request.param})) as box:
        yield box
        box.close(keep=False)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_the_host_deleted_stays_deleted(box, workspace, folder, writer):
    WRITERS[writer](box, folder)
    box.snapshot()
    (workspace / "d/f").unlink()

    with pytest.raises(fumehood.Conflict, match=r'"d/f" \(the host deleted it'):
        box.commit()
    assert os.listdir(workspace / "d") == []


@pytest.mark.parametrize("writer", WRITERS)
def test_a_folder_that_the_host_moved_in_keeps_its_files(box, workspace, folder, writer):
    WRITERS[writer](box, folder)
    shutil.rmtree(workspace / "d")
    (folder / "older").rename(workspace / "d")
    (workspace / "d/later").touch()

    with box.fork() as twin, pytest.raises(fumehood.Conflict, match='"d/f"'):
        twin.commit()
    assert (workspace / "d/f").read_text() == "precious\n"


@pytest.mark.parametrize("writer", WRITERS)
def test_the_hosts_work_beside_a_file_is_neither_undone_nor_a_conflict(
    box, workspace, folder, writer
):
    WRITERS[writer](box, folder)
    (workspace / "d").chmod(0o700)
    for name in ("d/later", "later"):
        (workspace / name).touch()

    assert "d/f" in [change.path for change in box.commit()]
    assert (workspace / "d").stat().st_mode & 0o777 == 0o700
    assert (workspace / "d/f").read_text().endswith("new\n") and (workspace / "d/later").exists()


def test_a_folder_is_renamed_while_the_host_works_elsewhere(box, workspace):
    output(box.run(sh("mkdir d/in; mv d/f d/in")))
    box.commit()
    output(box.run(sh("mv d/in d/out")))
    for name in ("d/later", "later"):
        (workspace / name).touch()
    box.commit()

    assert sorted(os.listdir(workspace / "d")) == ["later", "out"]


def test_a_file_call_leaves_nothing_that_keeps_a_fork_from_being_made(box):
    for number in range(10):
        box.run(["true"])
        box.write_file("new", str(number))
        with box.fork() as twin:
            assert twin.run(["grep", "-qx", str(number), "new"]).exit_code == 0


def test_a_fork_does_not_bring_back_what_was_committed_and_then_deleted(box, workspace):
    box.write_file("new", "x")
    with box.fork() as twin:
        twin.write_file("own", "x")
        box.commit()
        (workspace / "new").unlink()

        with pytest.raises(fumehood.Conflict, match=r'"new" \(the host deleted it'):
            twin.commit()
        assert [change.path for change in twin.commit(exclude=["new"])] == ["own"]


def test_a_swapped_workspace_is_noticed_after_a_restart(own_daemon, workspace, folder):
    (folder / "older").mkdir()
    (folder / "older/f").write_text("precious")
    (workspace / "f").write_text("old")
    with fumehood.connect() as hood:
        ran = hood.run(sh("echo new >f"), fumehood.Policy(mode="overlay"))
    own_daemon.stop()
    workspace.rename(folder / "gone")
    (folder / "older").rename(workspace)

    with fumehood.connect() as hood:
        with pytest.raises(fumehood.Conflict, match='"f"'):
            hood.overlay(ran.sandbox_id).commit()
        workspace.rename(folder / "older")
        (folder / "gone").rename(workspace)
        hood.overlay(ran.sandbox_id).commit()
    assert [(it / "f").read_text() for it in (workspace, folder / "older")] == ["new\n", "precious"]
