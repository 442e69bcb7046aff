"""The settings that every build on a machine shares: where base images come from, and a policy."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from fumehood._base import toml
from fumehood._base.image_reference import parse
from fumehood._base.quoting import escape, quote
from fumehood.errors import PolicyError
from fumehood.hostenv.paths import located_image
from fumehood.hostenv.policy import Policy

VARIABLE = "FUMEHOOD_BUILD_CONFIG"


@dataclass(frozen=True)
class BuildConfig:
    # Patterns, each with the image that stands in for what it matches. The first match counts.
    bases: list[tuple[str, str]] = field(default_factory=list)
    policy: Policy | None = None

    def base(self, name: str) -> str:
        """The reference for a name that a task chose, which therefore must not be a path."""
        try:
            parse(f"docker://{name}")
        except ValueError:
            raise PolicyError(f"{quote(name)} is not the name of an image in a registry") from None
        short, full = _spellings(name)
        for pattern, image in self.bases:
            start, star, end = pattern.partition("*")
            if not star and {*_spellings(pattern)} & {*_spellings(name.partition("@")[0]), full}:
                return image
            for spelling in (short, full) if star else ():
                if found := re.fullmatch(f"{re.escape(start)}(.*){re.escape(end)}", spelling):
                    return image.replace("*", found[1])
        return f"docker://{name}"


def load(bases: Mapping[str, str] | None = None) -> BuildConfig:
    """`bases` come before the file's."""
    given = _checked({} if bases is None else bases, ".")
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = os.path.abspath(os.environ.get(VARIABLE) or f"{folder}/fumehood/build.toml")
    if not (os.environ.get(VARIABLE) or os.path.lexists(path)):
        return BuildConfig(given)
    try:
        keys, folder = toml.read(path, "build settings"), os.path.dirname(path)
    except ValueError as error:
        raise PolicyError(str(error)) from None
    try:
        if others := keys.keys() - {"version", "policy", "bases"}:
            raise PolicyError(f'unknown key {quote(min(others))}; there are "policy" and "bases"')
        if keys.get("version", 1) != 1:
            raise PolicyError("it is not of version 1; upgrade Fumehood")
        if not isinstance(named := keys.get("policy", ""), str):
            raise PolicyError('"policy" is the path of a policy file')
        policy = Policy.load(os.path.join(folder, os.path.expanduser(named))) if named else None
        return BuildConfig(given + _checked(keys.get("bases", {}), folder), policy)
    except PolicyError as error:
        raise PolicyError(f"{escape(path)}: {error}") from None


def _checked(bases: object, folder: str) -> list[tuple[str, str]]:
    if not isinstance(bases, Mapping):
        raise PolicyError("bases must map names to images")
    pairs = []
    for pattern, image in bases.items():
        if not (isinstance(pattern, str) and isinstance(image, str)):
            raise PolicyError('bases: write each like "python:3.13" = "./python.tar", in quotes')
        if not image.count("*") <= pattern.count("*") <= 1:
            raise PolicyError(
                f'bases: {quote(pattern)} can hold one "*", and then its image can too'
            )
        # A letter is valid wherever a part of a name is.
        mark = "x" + os.urandom(4).hex()
        located = located_image(image.replace("*", mark), os.path.abspath(folder), None)
        pairs.append((pattern, located.replace(mark, "*")))
    return pairs


def _spellings(name: str) -> tuple[str, str]:
    """With its tag, without and with the registry and the namespace that Docker leaves implied."""
    short = re.sub(r"^((index\.)?docker\.io/)?(library/)?", "", name)
    short += "" if ":" in short.rpartition("/")[2] else ":latest"
    first, slash, _ = short.partition("/")
    if slash and (re.search("[.:]", first) or first == "localhost"):
        return short, short
    return short, f"docker.io/{'' if slash else 'library/'}{short}"
