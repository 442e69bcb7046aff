"""Layers, flattened as the OCI image specification says."""

import errno
import io
import itertools
import os
import random
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fumehood.confined.images.layers import LayerExtractor
from support.debian import entry, hard_link, symlink, tar


@pytest.fixture
def flatten(folder):
    def flatten(*layers):
        root = tempfile.mkdtemp(dir=folder)
        with closing(LayerExtractor(root, None)) as tree:
            for layer in layers:
                tree.apply(io.BytesIO(layer if isinstance(layer, bytes) else tar(*layer)))
            tree.finish()
        return Path(root)

    return flatten


def names(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.mark.parametrize("target", ["usr/bin", "/usr/bin", "../../usr/./bin/", "usr/../usr/bin"])
def test_parent_symlinks_resolve_inside(flatten, target):
    lower = [entry("usr/bin/old"), symlink("bin", target)]

    root = flatten(lower, [entry("/bin/new"), entry("bin/.wh.old")])

    assert names(root / "usr") == ["bin", "bin/new"] and os.readlink(root / "bin") == target


def test_symlink_to_the_host_stays_in_the_image(flatten, untouched):
    lower = [symlink("way", untouched.parent), symlink("up", "../outside")]
    hiding = [entry("way/.wh.canary"), entry("up/.wh..wh..opq")]

    root = flatten(lower, hiding, [entry("way/canary", b"own"), hard_link("twin", "way/canary")])

    assert (root / untouched.relative_to("/")).samefile(root / "twin")


@pytest.mark.parametrize(
    ("member", "code"),
    [
        (entry("../outside/canary"), errno.EPERM),
        (entry(".wh..."), errno.EINVAL),
        (entry("d/.wh.."), errno.EINVAL),
        (entry("d/.wh."), errno.EINVAL),
        (entry("loop/file"), errno.ELOOP),
        (hard_link("twin", "up/canary"), errno.ENOENT),
    ],
)
def test_bad_member_is_refused(flatten, untouched, member, code):
    lower = [entry("d/file"), symlink("loop", "loop"), symlink("up", "../outside")]

    flatten(lower, [entry("d/.wh.file")])
    with pytest.raises(OSError) as caught:
        flatten(lower, [member])

    assert caught.value.errno == code


def test_whiteouts_hide_files_and_trees(flatten):
    lower = [entry("file"), entry("tree/", mode=0o500), entry("tree/a/b"), entry("kept")]
    upper = [".wh.file", ".wh.tree", ".wh.absent", "no/.wh.x", "kept/.wh.x", ".wh..wh.plnk/1"]

    assert names(flatten(lower, map(entry, upper))) == ["kept"]


@pytest.mark.parametrize("marker", ["a/.wh..wh..opq", "a/.wh.b", ".wh.a"])
def test_whiteout_spares_its_own_layer_in_any_order(flatten, marker):
    lower = [entry("a/b/c/old"), entry("a/b/old"), entry("beside")]

    for upper in itertools.permutations([marker, "a/b/", "a/b/c/new"]):
        root = flatten(lower, map(entry, upper))
        assert names(root) == ["a", "a/b", "a/b/c", "a/b/c/new", "beside"]


def test_any_type_replaces_any_other(flatten):
    kinds = {
        0o100644: [entry("x")],
        0o040755: [entry("x/"), entry("x/inner/")],
        0o120777: [symlink("x", "elsewhere")],
        0o010644: [entry("x", type=b"6")],
        None: [entry("x", type=b"3"), hard_link("y", "x")],
    }
    for (_, lower), (mode, upper) in itertools.product(kinds.items(), repeat=2):
        root = flatten(lower, upper)
        assert [path.lstat().st_mode for path in root.iterdir()] == ([mode] if mode else [])


def test_hard_link_keeps_the_file_that_a_later_layer_replaces(flatten):
    root = flatten([entry("a", b"old")], [hard_link("b", "./a")], [entry("a", b"new")])

    assert ((root / "a").read_text(), (root / "b").read_text()) == ("new", "old")


def test_attributes(flatten):
    xattr = {"SCHILY.xattr.user.overlay.opaque": "y", "SCHILY.xattr.user.note": "a=\0\udcff"}
    lower = [entry("shut/", mode=0o555, mtime=7, pax_headers=xattr), entry("tmp/", mode=0o700)]
    upper = [entry("shut/su", mode=0o6755, uid=5, gid=6), entry("tmp/", mode=0o3777, uid=5, gid=6)]

    root = flatten(lower, [*upper, entry("link", type=b"2", linkname="shut", uid=5, gid=6)])

    modes = [(root / name).stat().st_mode & 0o7777 for name in ("shut", "shut/su", "tmp")]
    # Without its owner, a program loses its set-id bits.
    assert modes == [0o555, 0o6755 if os.geteuid() == 0 else 0o755, 0o3777]
    assert (root / "shut").stat().st_mtime == 7
    assert "user.overlay.opaque" not in os.listxattr(root / "shut")
    assert os.getxattr(root / "shut", "user.note") == b"a=\0\xff"
    owners = {(root / name).lstat()[4:6] for name in ("shut/su", "tmp", "link")}
    assert owners == {(5, 6) if os.geteuid() == 0 else (os.geteuid(), os.getegid())}


def test_layer_may_lack_its_closing_blocks(flatten):
    data = tar(entry("file", b"abc"))

    assert (flatten(data[:515], b"") / "file").read_text() == "abc"
    with pytest.raises(OSError, match="cut short"):
        flatten(data[:514])


def test_random_layers_stay_inside(flatten, untouched):
    chance = random.Random(3)
    targets = ["a", "/b", "..", "../outside", "a/../../outside", untouched.parent, "a/canary"]

    def member():
        above = chance.choice(["", "", "a/", "b/", "a/outside/"])
        name, target = above + chance.choice(["a", "b", "canary"]), chance.choice(targets)
        hiding = entry(above + chance.choice([".wh.a", ".wh.canary", ".wh..wh..opq"]))
        links = [symlink(name, target)] * 3 + [hard_link(name, target)]
        return chance.choice([entry(name, b"x"), entry(f"{name}/"), hiding, *links])

    roots = []
    for _ in range(400):
        with suppress(OSError):
            roots.append(flatten(*([member() for _ in range(3)] for _ in range(3))))

    # Many are refused, so this shows that enough others were unpacked, with symlinks to follow.
    assert sum(any(it.is_symlink() for it in root.iterdir()) for root in roots) >= 20
