"""Reads a compose file's YAML.

Compose follows YAML 1.2, where PyYAML would take `no` for false and `22:22` for a number. So every
scalar but a boolean or null stays text, and the key that holds it decides what it means.
"""

from dataclasses import dataclass, field
from typing import Any

import yaml

from fumehood._base.quoting import escape, quote
from fumehood.compose.model import ComposeError

_MAX_NODES = 100_000
_MAX_DEPTH = 32
_STANDARD = "tag:yaml.org,2002:"
_KINDS = [
    _STANDARD + it for it in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq")
] + [f"{_STANDARD}map", "!override"]

Place = tuple[str, ...]


@dataclass
class Document:
    keys: dict[str, Any]
    # The keys with `!reset` or `!override`, for which earlier files' values are dropped.
    replaced: list[Place] = field(default_factory=list)


def parse(data: bytes, name: str) -> Document:
    reader = _Reader()
    try:
        node = yaml.compose(data, yaml.SafeLoader)
        keys = reader.read(node, ()) if node else {}
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ComposeError(escape(f"{name}{line}: not valid YAML: {error.problem}")) from None
    except yaml.YAMLError:
        raise ComposeError(f"{escape(name)}: it is not text; save it as UTF-8") from None
    except RecursionError:
        raise ComposeError(f"{escape(name)}: it is nested too deeply") from None
    if not isinstance(keys, dict):
        raise ComposeError(f'{escape(name)}: expected a mapping with the key "services"')
    return Document(keys, reader.replaced)


class _Reader:
    """It counts each use of an anchor, since a few lines of them can stand for billions."""

    def __init__(self) -> None:
        self.replaced: list[Place] = []
        self._count = 0

    def read(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MAX_NODES or depth > _MAX_DEPTH:
            raise _fault(node, f"more than {_MAX_NODES} values, or {_MAX_DEPTH} levels")
        if node.tag not in _KINDS:
            raise _fault(node, f"the tag {quote(node.tag)} is not supported")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(it, (*place, ""), depth + 1) for it in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        if node.tag == f"{_STANDARD}bool" and node.value.lower() in ("true", "false"):
            return node.value.lower() == "true"
        return None if node.tag == f"{_STANDARD}null" else node.value

    def _mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be text")
            if key.tag == f"{_STANDARD}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise _fault(base, '"<<" takes mappings')
                    inherited = self.read(base, place, depth) | inherited
                continue
            if key.value in own:
                raise _fault(key, f"the key {quote(key.value)} is given twice")
            if value.tag in ("!reset", "!override"):
                self.replaced.append((*place, key.value))
            is_reset = value.tag == "!reset"
            own[key.value] = ... if is_reset else self.read(value, (*place, key.value), depth)
        return {key: it for key, it in (inherited | own).items() if it is not ...}


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
