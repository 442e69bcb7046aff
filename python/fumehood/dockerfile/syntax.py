"""Parses a Dockerfile, and refuses by name whatever the builder would not carry out."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fumehood import _core
from fumehood._base.quoting import escape
from fumehood.dockerfile import words
from fumehood.errors import BuildError

_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link", "checksum"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_MOUNT_KEYS = {
    "cache": {"target", "id", "sharing", "mode", "uid", "gid"},
    "bind": {"target", "source", "from", "rw", "ro"},
    "tmpfs": {"target", "size"},
}
_SYNONYMS = {
    "dst": "target",
    "destination": "target",
    "src": "source",
    "readonly": "ro",
    "readwrite": "rw",
}
_FRONTEND = r"(docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?"
_HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")
# Stands for "<<" while the library parses. It is no character, but JSON can hold it.
_MASK = "\uffff"
# Docker takes this, and the library does not.
_NO_ENTRYPOINT = re.compile(r"(?im)^ENTRYPOINT[ \t]+\[[ \t]*\]$")


@dataclass(frozen=True)
class Heredoc:
    name: str
    body: str
    is_quoted: bool


@dataclass(frozen=True)
class Instruction:
    keyword: str
    line: int
    # The whole of it on one line, for messages.
    text: str
    # A list if it was written as JSON or has several parts, and otherwise the rest of the line.
    arguments: list[str] | str
    flags: dict[str, str] = field(default_factory=dict)
    mounts: list[dict[str, str]] = field(default_factory=list)
    # By the word that opens each, in order.
    heredocs: list[tuple[str, Heredoc]] = field(default_factory=list)


@dataclass(frozen=True)
class Dockerfile:
    name: str
    escape: str
    # The ARG instructions before the first FROM.
    preamble: list[Instruction]
    # Each begins with its FROM, whose arguments are the image and perhaps the stage's name.
    stages: list[list[Instruction]]


@contextmanager
def at_line(name: str, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BuildError(escape(f"{name}:{line}: {error}")) from None


def parse(text: str, name: str) -> Dockerfile:
    """`text` has plain newlines. Raises BuildError."""
    if "\0" in text or _MASK in text:
        raise BuildError(escape(f"{name}: a NUL byte is not allowed, nor is U+FFFF"))
    directives = re.match(r"(?:[ \t]*#[ \t]*\w+[ \t]*=.*\n)*", text)
    mark = "`" if directives and re.search(r"(?i)escape\s*=\s*`", directives[0]) else "\\"
    lines = text.split("\n")
    heredocs = _join_lines(lines, mark, name)
    masked = _NO_ENTRYPOINT.sub("ENTRYPOINT none", "\n".join(lines)).replace("<<", _MASK)
    try:
        tree = json.loads(_core.parse_dockerfile(masked))
    except ValueError as error:
        cause = re.sub(r" at line \d+ column \d+$", "", error.args[0])
        raise BuildError(escape(f"{name}:{error.args[1] or 1}: {cause}")) from None
    frontend = tree["parser_directives"]["syntax"]
    if frontend and not re.fullmatch(_FRONTEND, chosen := frontend["value"]["value"]):
        raise BuildError(escape(f"{name}:1: the directive syntax={chosen} is not supported"))

    starts = [0, *(found.end() for found in re.finditer(b"\n", masked.encode()))]
    groups: list[list[Instruction]] = [[]]
    for node in tree["instructions"]:
        keyword = node["kind"].upper()
        line = bisect_right(starts, node[keyword.lower()]["span"]["start"])
        groups += [[]] if keyword == "FROM" else []
        with at_line(name, line):
            if keyword == "ONBUILD":
                raise ValueError("ONBUILD is not supported")
            flags, mounts = _flags(keyword, node.get("options", ()))
            arguments, found = _arguments(keyword, node), heredocs.get(line, [])
        if _NO_ENTRYPOINT.match(lines[line - 1]):
            arguments = []
        groups[-1].append(
            Instruction(keyword, line, lines[line - 1], arguments, flags, mounts, found)
        )
    return Dockerfile(name, mark, groups[0], groups[1:])


def _join_lines(lines: list[str], mark: str, name: str) -> dict[int, list[tuple[str, Heredoc]]]:
    """Puts each instruction on its first line, and takes the here-documents out.

    The library keeps the continuations in a shell command, and sees only a here-document that
    opens one, which leaves out `RUN cat <<EOF`.
    """
    heredocs: dict[int, list[tuple[str, Heredoc]]] = {}
    rest, stripped = iter(range(len(lines))), {line.lstrip("\t") for line in lines}

    def take() -> Iterator[str]:
        for number in rest:
            line, lines[number] = lines[number], ""
            yield line

    def is_blank(line: str) -> bool:
        return line.lstrip()[:1] in ("", "#")

    for first in rest:
        if is_blank(lines[first]):
            continue
        parts = [lines[first].lstrip()]
        while (last := parts[-1].rstrip(" \t")).endswith(mark) and not last.endswith(mark * 2):
            parts[-1:] = [last[:-1], next((it for it in take() if not is_blank(it)), "")]
        lines[first] = joined = "".join(parts).rstrip()
        if "<<" not in joined or not re.match(r"(?i)(RUN|COPY|ADD)\s", joined):
            continue
        for word in words.split(re.sub(r"(\s\d*<<-?)[ \t]+", r"\1", joined), "\\"):
            if not (opener := _HEREDOC.fullmatch(word)):
                continue
            end, body = re.sub(r"""["'\\]""", "", opener[2]), []
            # Older Dockers left `<< END` to the shell, and some files have no such line.
            if word not in joined and end not in stripped:
                continue
            for line in take():
                if (line := line.lstrip("\t") if opener[1] else line) == end:
                    break
                body.append(line + "\n")
            else:
                raise BuildError(escape(f"{name}:{first + 1}: no line {end} ends the heredoc"))
            document = Heredoc(end, "".join(body), end != opener[2])
            heredocs.setdefault(first + 1, []).append((word, document))
    return heredocs


def _plain(node: Any) -> Any:
    """Takes away the positions and the names of variants."""
    if isinstance(node, list):
        return list(map(_plain, node))
    if isinstance(node, dict):
        return _plain(node["value"] if "value" in node else next(iter(node.values())))
    return node.replace(_MASK, "<<")


def _arguments(keyword: str, node: dict[str, Any]) -> Any:
    match keyword:
        case "FROM":
            return _plain([node["image"], *(node["as_"] or ())[1:]])
        case "COPY" | "ADD":
            return _plain([*node["src"], node["dest"]])
        case "MAINTAINER":
            return _plain(node["name"])
        case "HEALTHCHECK":
            return _plain(node["arguments"].get("arguments", []))
    return _plain(node["arguments"])


def _flags(keyword: str, options: Any) -> tuple[dict[str, str], list[dict[str, str]]]:
    flags, mounts = {}, []
    for option in options:
        name, value = _plain(option["name"]), _plain(option["value"] or "")
        if name not in _FLAGS[keyword]:
            raise ValueError(f"{keyword} --{name} is not supported")
        if name in flags:
            raise ValueError(f"--{name} is given twice")
        if name == "network" and value not in ("default", "none"):
            raise ValueError(f"RUN --network={value} is not supported; the policy sets the network")
        if name == "mount":
            mounts.append(_mount(value))
        elif value or name == "link":
            flags[name] = value
        else:
            raise ValueError(f"--{name} needs a value, as in --{name}=VALUE")
    return flags, mounts


def _mount(text: str) -> dict[str, str]:
    pairs = (part.partition("=") for part in re.sub("[\"']", "", text).split(","))
    keys = {"type": "bind"} | {_SYNONYMS.get(k.lower(), k.lower()): v for k, _, v in pairs}
    if keys["type"] not in _MOUNT_KEYS:
        raise ValueError(f"RUN --mount=type={keys['type']} is not supported")
    if others := keys.keys() - _MOUNT_KEYS[keys["type"]] - {"type"}:
        raise ValueError(f"RUN --mount=type={keys['type']} with {min(others)} is not supported")
    if not keys.get("target"):
        raise ValueError("RUN --mount needs a target")
    return keys
