"""Layouts, archives and registries: those that skopeo writes, and damaged ones."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

from fumehood import PolicyError, UnsupportedHost
from fumehood.daemon.images import registry
from fumehood.daemon.images.store import Images
from support import debian
from support.debian import blob, docker_archive, entry, oci_index, oci_layout, oci_manifest, tar

ONE, TWO = tar(entry("etc/name", b"one"), entry("gone")), tar(entry("etc/name", b"two"))
LAYERS = [ONE, TWO, ONE, tar(entry(".wh.gone"))]
CONFIG = {"Env": ["A=1=2", "EMPTY=", "BARE"], "WorkingDir": "/app", "User": "web:web"}


def check(image):
    assert (image.env, image.cwd, image.user) == ({"A": "1=2", "EMPTY": ""}, "/app", "web:web")
    assert os.listdir(image.root) == ["etc"] and name(image) == "one"
    assert {os.stat(f"{image.root}/{path}").st_mode for path in ("", "etc")} == {0o40755}


def name(image):
    return Path(image.root, "etc/name").read_text()


@pytest.mark.once
@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    ("kind", "tag"), [("oci-archive", "v1"), ("docker-archive", "acme/app:v1")]
)
def test_archives_that_skopeo_writes(images, folder, kind, tag, gzipped):
    path = folder / "image.tar"
    layout = oci_layout(folder / "layout", LAYERS, CONFIG)
    debian.skopeo_copy(f"oci:{layout}", f"{kind}:{path}:{tag}", folder)
    if gzipped:
        path.write_bytes(gzip.compress(path.read_bytes()))

    for reference in (f"{kind}:{path}:{tag}", f"{kind}:{path}", str(path)):
        check(images.get(reference))
    with pytest.raises(PolicyError, match=rf"tagged 'other:v2'; choose among \[.*{tag}"):
        images.get(f"{kind}:{path}:other:v2")


def test_docker_save_is_read_as_skopeo_reads_it(images, folder):
    saved = docker_archive(folder / "saved.tar", LAYERS, CONFIG)
    debian.skopeo_copy(f"docker-archive:{saved}", f"oci:{folder}/layout", folder)

    check(images.get(f"docker-archive:{saved}:test:latest"))
    check(images.get(f"{folder}/layout"))


@pytest.mark.once
def test_zstd_needs_its_program(images, jobs, folder):
    debian.program("zstd")
    layout = oci_layout(folder / "layout", LAYERS, CONFIG)
    debian.skopeo_copy(f"oci:{layout}", f"oci:{folder}/z", folder, "--dest-compress-format=zstd")

    jobs.path = str(folder)
    with pytest.raises(PolicyError, match="install the zstd program"):
        images.get(f"{folder}/z")
    jobs.path = os.defpath
    check(images.get(f"{folder}/z"))


@pytest.mark.once
def test_zstd_may_begin_and_end_with_a_skippable_frame(images, folder, monkeypatch):
    def compress(data, *_, **__):
        packed = subprocess.check_output([debian.program("zstd")], input=data)
        skippable = b"\x5e\x2a\x4d\x18\x04\0\0\0skip"
        return skippable + packed + skippable

    monkeypatch.setattr(debian.gzip, "compress", compress)
    check(images.get(str(oci_layout(folder / "layout", LAYERS, CONFIG))))


@pytest.mark.once
def test_several_images_need_a_tag(images, folder):
    layout = folder / "layout"
    oci_index(layout, a=oci_manifest(layout, [ONE]), b=oci_manifest(layout, [TWO]))

    assert [name(images.get(f"oci:{layout}:{tag}")) for tag in "ab"] == ["one", "two"]
    with pytest.raises(PolicyError, match=r"choose among \['a', 'b'\]"):
        images.get(f"oci:{layout}")


@pytest.mark.once
def test_index_gives_this_architecture(images, folder):
    layout = folder / "layout"

    def built(layer, architecture, **variant):
        platform = {"os": "linux", "architecture": architecture, **variant}
        return oci_manifest(layout, [layer], architecture=architecture) | {"platform": platform}

    def index(*manifests):
        return blob(layout, "index.v1+json", json.dumps({"manifests": manifests}).encode())

    foreign, newer = built(TWO, "s390x"), built(TWO, debian.ARCHITECTURE, variant="v9")
    every = index(foreign, newer, built(ONE, debian.ARCHITECTURE))
    oci_index(layout, every=every, none=index(foreign), bare=foreign | {"platform": None})

    assert name(images.get(f"oci:{layout}:every")) == "one"
    for tag in ("none", "bare"):
        with pytest.raises(PolicyError, match="use one built for"):
            images.get(f"oci:{layout}:{tag}")


@pytest.mark.once
@pytest.mark.parametrize("damage", ["does not match", "is missing", "not a regular file"])
def test_every_blob_is_verified(images, folder, damage):
    layout = oci_layout(folder / "layout", [ONE])

    for path in list((layout / "blobs/sha256").iterdir()):
        path.rename(folder / "kept")
        if damage == "does not match":
            path.write_bytes((folder / "kept").read_bytes() + b" ")
        elif damage == "not a regular file":
            os.mkfifo(path)
        with pytest.raises(PolicyError, match=damage):
            images.get(str(layout))
        (folder / "kept").rename(path)

    assert images.all() == [] and os.listdir(folder / "store/work") == []
    assert name(images.get(str(layout))) == "one"


@pytest.mark.once
def test_configuration_cannot_vouch_for_other_layers(images, folder):
    saved = docker_archive(folder / "saved.tar", [ONE])
    (folder / "forged.tar").write_bytes(saved.read_bytes().replace(b"\0one", b"\0bad"))

    with pytest.raises(PolicyError, match="does not match"):
        images.get(f"{folder}/forged.tar")
    assert name(images.get(str(saved))) == "one"


@pytest.mark.once
def test_malformed_images_are_refused(images, folder):
    def file(data):
        (folder / "file").write_bytes(data)
        return folder / "file"

    def saved(text):
        return file(tar(entry("manifest.json", text)))

    layout = folder / "layout"
    whole = docker_archive(folder / "whole.tar", [ONE]).read_bytes()
    cases = [
        ("not a tar", lambda: file(b"text" * 200)),
        ("cut short", lambda: file(whole[:2000])),
        ("damaged", lambda: file(gzip.compress(whole)[:-20])),
        ("as a folder", lambda: file(ONE)),
        ("malformed", lambda: saved(b"[" * 100_000)),
        ("malformed", lambda: saved(b"[7]")),
        ("larger than", lambda: saved(b" " * 5_000_000)),
        ("leads out", lambda: saved(b'[{"Config": "../x", "Layers": []}]')),
        ("NUL", lambda: oci_layout(layout, [ONE], {"Env": ["A=\0"]})),
        ("different layers", lambda: oci_layout(layout, [ONE], rootfs={"diff_ids": []})),
        ("leads out", lambda: oci_layout(layout, [tar(entry("../x"))])),
        ("not a SHA-256", lambda: oci_index(layout, a={"digest": "sha256:../../x"})),
        ("No such file", lambda: folder / "absent"),
    ]
    for message, make in cases:
        with pytest.raises(PolicyError, match=message):
            images.get(str(make()))
    assert name(images.get(str(file(whole)))) == "one"


def test_registry_is_asked_once_and_again_on_refresh(images, jobs, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    with debian.registry(oci_layout(folder / "one", LAYERS, CONFIG), folder) as served:
        check(first := images.get(served))
        assert first == images.get(f"{folder}/one")
        newer = oci_layout(folder / "two", [TWO])
        debian.skopeo_copy(f"oci:{newer}", f"docker://{served}", folder, "--format=v2s2")

        assert Images(f"{folder}/store", jobs).get(f"docker://{served}") == first
        assert name(images.get(served, refresh=True)) == "two"
        with pytest.raises(PolicyError, match=r"cannot be pulled: .*manifest unknown"):
            images.get(served.replace(":latest", ":absent"))

        monkeypatch.setattr(registry, "PATH", str(folder))
        with pytest.raises(UnsupportedHost, match="needs skopeo"):
            images.get(served, refresh=True)
    assert name(images.get(served)) == "two"


def test_ids_that_are_not_mapped_are_passed_over(images, jobs, folder):
    jobs.prefix = [debian.program("unshare"), "--map-root-user"]
    layout = oci_layout(folder / "layout", [tar(entry("etc/name", b"one", uid=33, gid=33))])

    assert Path(images.get(str(layout)).root, "etc/name").stat().st_uid == os.geteuid()


@pytest.mark.slow
@pytest.mark.once
def test_debian_from_a_registry_is_what_tar_unpacks(images, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    tarball = debian.debian_root()
    with debian.registry(oci_layout(folder / "layout", [tarball]), folder) as served:
        root = images.get(served).root
    (folder / "plain").mkdir()
    subprocess.run(["tar", "--numeric-owner", "-xpf", tarball, "-C", folder / "plain"], check=True)

    def listing(top):
        found = {path.relative_to(top): path.lstat() for path in top.rglob("*")}
        return {
            path: (
                s.st_mode & ~(0o6000 if os.geteuid() else 0),
                s.st_nlink,
                s.st_uid,
                s.st_gid,
                s.st_mtime,
            )
            for path, s in found.items()
            if not (top / path).is_char_device() or (top / path).is_symlink()
        }

    assert listing(Path(root)) == listing(folder / "plain")
    subprocess.run(["diff", "-r", "--no-dereference", "-xdev", root, folder / "plain"], check=True)
    assert Path(root, "usr/sbin/adduser").exists()
