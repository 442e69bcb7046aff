"""The classes and modules that both sides have a copy of, and that so cross by name."""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

from . import values

# Their exceptions and classes steer a test run.
FRAMEWORKS = {"unittest", "pytest", "_pytest", "pluggy", "doctest", "bdb", "_fumehood"}


def lookup(module, qualname):
    found = sys.modules.get(module) or import_module(module)
    for part in filter(None, qualname.split(".")):
        found = vars(found)[part]
    return found


def is_enum(kind):
    return any(values.key_of(it) == "enum.Enum" for it in kind.__mro__)


class Names:
    def __init__(self, workspace, common):
        self._workspace = workspace + "/"
        # The task's own modules that both sandboxes hold.
        self._common = {self._workspace + it for it in common}

    def home(self, module):
        """Where a module comes from: "library", "common", or "own" if only this side has it."""
        found = sys.modules.get(module) if isinstance(module, str) else None
        if not isinstance(found, ModuleType) or module == "__main__":
            return "own"
        path = vars(found).get("__file__") or ""
        if path in self._common:
            return "common"
        return "own" if path.startswith((self._workspace, "/tmp/")) else "library"

    def of(self, value):
        """The module and the name under which the other side finds its copy, or None."""
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if self.home(module) == "own" or not isinstance(name, str):
            return None
        try:
            return (module, name) if lookup(module, name) is value else None
        except (KeyError, TypeError):
            return None

    def is_plain_class(self, kind):
        """Whether the candidate may name this class to the tests."""
        if not isinstance(kind, type) or self.of(kind) is None:
            return False
        if any(str(it.__module__).partition(".")[0] in FRAMEWORKS for it in kind.__mro__):
            return False
        return (
            self.home(kind.__module__) == "common"
            or kind in (object, type, bool, SimpleNamespace, values.base_of(kind))
            or values.key_of(kind) in values.IMMUTABLE
            or issubclass(kind, BaseException)
            or (is_enum(kind) and bool(kind.__members__))
        )

    def is_record(self, kind):
        """Whether an instance is no more than its attributes, of a class that both sides have."""
        return kind is SimpleNamespace or (
            kind is not object
            and self.is_plain_class(kind)
            and all(
                self.home(it.__module__) == "common" or it.__module__ in ("abc", "typing")
                for it in kind.__mro__[:-1]
            )
        )
