"""The parts of Harbor's adapter that need no Harbor."""

import os

import pytest

from fumehood import Policy, aio
from fumehood.hostenv import allowlists
from fumehood.integrations import transfers


@pytest.mark.parametrize(
    ("allowed", "host", "rules"),
    [
        (["@internet"], "*.example", ["*.example:80", "*.example:443"]),
        (["@internet"], "169.254.169.254", []),
        (["@internet"], "10.0.0.0/8", []),
        (["@internet"], "0.0.0.0/0", []),
        (["@internet"], "8.0.0.0/5", []),
        (["@internet"], "fd00::/8", []),
        (["@internet"], "127.0.0.1", []),
        (["@internet"], "localhost", []),
        (["@internet"], "pinned.test", []),
        (["@internet"], "8.8.8.0/24", ["8.8.8.0/24:80", "8.8.8.0/24:443"]),
        (["@internet"], "2606:4700::1", ["[2606:4700::1]:80", "[2606:4700::1]:443"]),
        (["10.0.0.0/8:22"], "10.1.2.3", ["10.1.2.3:22"]),
        (["a.example"], "b.example", []),
        (["GET https://a.example/x", "b.test"], "*.example", ["GET https://a.example/x"]),
    ],
)
def test_an_allowlist_only_takes_rights_away(allowed, host, rules):
    assert allowlists.narrowed(allowed, ["pinned.test"], host) == rules


@pytest.fixture
async def box(base):
    async with aio.connect() as hood:
        image = await hood.build_image(base, dockerfile_text="FROM base\nUSER nobody")
        async with hood.sandbox(Policy(image=image.id, mode="image")) as box:
            yield box


async def test_folders_merge_both_ways_whoever_the_images_user_is(box, workspace, write):
    write({"in/sub/new": "new", "out/sub/old": "old", "out/sub/new": "stale", "file": "file"})
    await box.run(["sh", "-c", "mkdir -pm 700 /opt/sub; echo own >/opt/sub/own"], user="0")
    await transfers.upload_folder(box, "in", "/opt")
    await transfers.upload_file(box, "file", "/opt/sub")
    await transfers.download(box, "/opt/.", "out", 1 << 20)

    found = {it.name: it.read_text() for it in (workspace / "out/sub").iterdir()}
    assert found == {"new": "new", "old": "old", "own": "own\n", "file": "file"}
    assert os.listdir("out") == ["sub"]


async def test_no_download_leads_to_the_hosts_files(box, workspace, canary):
    links = {"sub/in": "../file", "sub/up": "..", "a": canary.path, "b": "../x", "c": "sub/up/.."}
    script = "; ".join(f"ln -s {target} {name}" for name, target in links.items())
    await box.run(["sh", "-c", f"mkdir sub; echo own >file; {script}"], cwd="/opt", user="0")
    (workspace / "out").mkdir()
    (workspace / "out/sub").symlink_to(canary.path.parent)

    left_out = await transfers.download(box, "/opt/.", "out", 1 << 20)

    assert sorted(map(os.path.basename, left_out)) == ["a", "b", "c"]
    assert sorted(os.listdir("out")) == ["file", "sub"]
    assert (workspace / "out/sub/in").read_text() == "own\n"
    assert os.listdir(canary.path.parent) == ["canary"]
