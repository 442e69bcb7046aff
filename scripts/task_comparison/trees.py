"""Compares what buildah and Fumehood build from one Dockerfile, as seen from inside each image."""

import os
from typing import Any

import fumehood
from task_comparison.control import Control
from task_comparison.tasks import Build, CannotCompare

# What each runtime provides is no part of the image.
_PROVIDED = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_PROVIDED += ("/run/.containerenv", "/etc/mtab", "/.fumehood", "/etc/machine-id")
_FIND = f"find / \\( -path {' -o -path '.join(_PROVIDED)} \\) -prune -o"
_LIST = f"""set -e
{_FIND} -type d -printf '%M %U:%G\\t%p\\0' -o -printf '%M %U:%G links=%n %l\\t%p\\0'
{_FIND} -type f -exec cksum -z {{}} +"""

Tree = dict[str, str]


def compare(hood: fumehood.Hood, control: Control, build: Build, theirs: str) -> dict[str, Any]:
    """Differences are kept apart where two of buildah's own builds differ too."""
    image = hood.build_image(build.context, dockerfile=build.dockerfile, build_args=build.arguments)
    policy = fumehood.Policy(image=image.id, mode="image", limits={"output": "256M"})
    listed = hood.run(["sh", "-c", _LIST], policy, user=0)
    if listed.exit_code or listed.truncated:
        raise CannotCompare(f"the image cannot be listed: {listed.stderr[-1000:]!r}")
    own = image.config
    settings = {"Cmd": list(own.cmd), "Entrypoint": list(own.entrypoint), "User": own.user}
    settings |= {"Env": [f"{key}={it}" for key, it in own.env.items()], "WorkingDir": own.workdir}
    ours = _tree(listed.stdout.decode(errors="backslashreplace"), settings)
    first = _tree(control.read(theirs, _LIST), control.settings(theirs))
    differing, varying = _differing(first, ours), set[str]()
    if differing:
        again = control.build(build)
        second = _tree(control.read(again, _LIST), control.settings(again))
        varying = _varying(differing, ours, first, second)
    return {
        "entries": len(first),
        "varying": sorted(varying),
        "different": {it: [first.get(it), ours.get(it)] for it in sorted(differing - varying)},
    }


def _tree(listing: str, settings: dict[str, Any]) -> Tree:
    tree = {key: str(settings.get(key) or "") for key in ("Cmd", "Entrypoint", "User")}
    tree["WorkingDir"] = os.path.normpath(settings.get("WorkingDir") or "/")
    tree["Env"] = str(sorted(settings.get("Env") or ()))
    for line in filter(None, listing.split("\0")):
        if line[0].isdigit():
            checksum, size, path = line.split(" ", 2)
            tree[path] += f"size={size} crc={checksum}"
        else:
            facts, path = line.split("\t", 1)
            # An image has no entry for its root, whose mode is the runtime's choice.
            tree[path] = "" if path == "/" else facts
    return tree


def _differing(one: Tree, other: Tree) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def _varying(differing: set[str], ours: Tree, first: Tree, second: Tree) -> set[str]:
    """Only content can vary, as a log's does, or the names in a folder, as git's objects do."""
    unsteady, both = _differing(first, second), first.keys() & second.keys()

    def lasting_folder(path: str) -> str:
        return path if path in both or path == "/" else lasting_folder(os.path.dirname(path))

    folders = {lasting_folder(it) for it in unsteady - both}
    # Git sorts its objects into folders by chance, so any of those can gain one.
    folders |= {it for it in both if it.endswith("/objects", 0, -3) and it[:-3] in folders}

    def varies(path: str) -> bool:
        if path not in both:
            return lasting_folder(path) in folders
        if path not in ours:
            return path in folders
        return path in unsteady and ours[path].split("size=")[0] == first[path].split("size=")[0]

    return set(filter(varies, differing))
