"""The most that a token's holder may ask for. A request above it is refused, and never trimmed."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from fumehood._base.quoting import quote
from fumehood._base.symlinks import resolve_path
from fumehood.errors import NotAuthorized, PolicyError
from fumehood.hostenv.paths import within
from fumehood.policy import hosts
from fumehood.policy.rules import Rule, covers, parse_rule
from fumehood.policy.schema import HOSTLESS_MODES, TOOL_FILES, WIRE
from fumehood.policy.validate import Settings, nest
from fumehood.policy.wire import gpu_names, parse

_LEVELS = ("off", "changes", "full", "trace")
_MODES = ("empty", "read-only", "overlay", "direct")
_LIMITS = ("timeout", "memory", "processes", "cpu", "disk", "output")
_DEFAULT_LIMITS = {"limits.processes": 4096, "limits.output": WIRE["limits.output"].default}
# The keys that can be replaced while a sandbox is open.
NETWORK_RULES = ("network.allow", "network.ask", "network.deny", "network.hosts")
_LIMITING = ("network.ask", "network.deny", "network.hosts", "network.resolver")
# What of the owner's surroundings a holder's sandboxes get. The rest would show the owner's files.
_INHERITED = ("caller.proxy.", "caller.policy_files", "caller.installation", "caller.cdi_dirs")


def prepare(text: str) -> str:
    """Checks a new ceiling, and gives what is to be stored of it."""
    settings = parse(text)
    if any("value" in keys for keys in settings.get("secrets", {}).values()):
        raise PolicyError("a ceiling only names secrets; register them with `fumehood secret add`")
    # Only the names count, and the values may be secrets.
    settings["env.set"] = dict.fromkeys(
        [*settings.pop("env.pass", ()), *settings.get("env.set", ())], ""
    )
    own = {
        key: it
        for key, it in settings.items()
        if not key.startswith("caller.") or key.startswith(_INHERITED)
    }
    return _text(own)


class Ceiling:
    def __init__(self, text: str) -> None:
        self._ceiling = parse(text)
        self._workspace: str | None = self._ceiling.get("workspace")
        self._mode = self._ceiling.get("mode", "direct") if self._workspace else "empty"
        self._parsed = {kind: _rules(self._ceiling, kind) for kind in ("allow", "ask", "deny")}

    @property
    def allows_commit(self) -> bool:
        return bool(self._mode == "direct")

    def admit(self, policy: str) -> str:
        """Gives the policy as it is to be used."""
        asked = parse(policy)
        if "workspace" not in asked and asked.setdefault("mode", "empty") not in HOSTLESS_MODES:
            raise PolicyError('this "mode" needs a "workspace"; without one, it is an empty one')
        _refuse([*self._excesses(asked), *self._omissions(asked), *self._network_omissions(asked)])
        return _text(
            asked | {key: it for key, it in self._ceiling.items() if key.startswith(_INHERITED)}
        )

    def check_rights(self, rights: Settings, policy: str) -> None:
        """For what a grant or an approval adds to a sandbox with this policy."""
        held = parse(policy)
        limiting = {key: held[key] for key in _LIMITING if key in held}
        missing = self._file_omissions(held)
        has_files = any(key.startswith("files.") for key in rights)
        excesses = self._excesses(rights, held.get("workspace"))
        _refuse(
            [
                *excesses,
                *self._network_omissions(limiting | rights),
                *(missing if has_files else ()),
            ]
        )

    def check_network(self, policy: Settings, added: Iterable[Rule]) -> None:
        """For a policy with replaced network rules. They must also restrict what was `added`."""
        rules = {key: policy[key] for key in NETWORK_RULES if key in policy}
        reached = [*policy.get("network.allow", ()), *(rule.text for rule in added)]
        omissions = self._network_omissions(policy | {"network.allow": reached})
        _refuse([*self._excesses(rules), *omissions])

    def check_request(self, method: str, url: str) -> None:
        """For a held request that an approver would let through."""
        try:
            # In a rule, a "*" stands for more than itself, which errs towards a refusal.
            rule = parse_rule(f"{method} {url.partition('?')[0]}")
        except ValueError:
            raise NotAuthorized("only the owner can approve a request like this") from None
        pins = self._ceiling.get("network.hosts", {}).items()
        places = [rule.host, *(it for name, it in pins if hosts.includes(name, rule.host))]
        is_denied = any(
            it.reaches(place, rule.ports[0]) and it.catches(method, rule.path or "/")
            for it in self._rules("deny")
            for place in places
        )
        if is_denied or not self._covers(rule, "allow", "ask"):
            _refuse([f"{quote(rule.text)} is not among its rules"])

    def _excesses(self, asked: Settings, workspace: str | None = None) -> Iterator[str]:
        ceiling, workspace = self._ceiling, asked.get("workspace", workspace)
        each: dict[str, Callable[[Any], bool]] = {
            "files.read": lambda grant: self._may_read(_path(grant, workspace), workspace),
            "files.write": lambda grant: self._may_write(grant, workspace),
            "files.sockets": lambda grant: _path(grant, workspace) in self._paths("sockets"),
            "files.devices": lambda grant: _path(grant, workspace) in self._paths("devices"),
            "files.mounts": lambda mount: self._may_mount(mount, workspace),
            "volumes": lambda mount: any(
                it["source"] == mount["source"] and mount.get("write", 0) <= it.get("write", 0)
                for it in ceiling.get("volumes", ())
            ),
            # An exemption takes from the ceiling's own globs, and from the defaults.
            "files.deny": lambda glob: glob[0] != "!" or glob in ceiling.get("files.deny", ()),
            "files.protect": lambda glob: (
                glob[0] != "!" or glob in ceiling.get("files.protect", ())
            ),
            "exec.allow": lambda name: name in ceiling.get("exec.allow", [name]),
            "env.set": lambda name: name in ceiling.get("env.set", ()),
            "network.allow": lambda text: self._covers(parse_rule(text), "allow"),
            "network.ask": lambda text: self._covers(parse_rule(text), "allow", "ask"),
            "network.deny": lambda _: True,
            "network.hosts": lambda name: (
                asked["network.hosts"][name] == ceiling.get("network.hosts", {}).get(name)
            ),
            "secrets": lambda name: _may_use(
                asked["secrets"][name], ceiling.get("secrets", {}).get(name)
            ),
        }
        for key, value in asked.items():
            if key in each:
                above = (item for item in value if not each[key](item))
                yield from (f'"{key}" has {quote(_name(item))}' for item in above)
            elif not self._allows(key, value):
                yield f'"{key}" is not within it'

    def _allows(self, key: str, value: Any) -> bool:
        if key in ("version", "caller.umask", "audit.level", "network.ask_timeout"):
            return True
        if key in ("hostname", "files.grantable", "caller.gateway", *TOOL_FILES):
            return True
        if key == "nesting":
            return bool(value <= self._ceiling.get(key, False))
        if key == "gpu":
            most = self._ceiling.get(key, False)
            return most is True or set(gpu_names(value)) <= set(gpu_names(most))
        if key == "mode":
            return value in HOSTLESS_MODES or _MODES.index(value) <= _MODES.index(self._mode)
        if key.startswith("limits."):
            # `disk` can also raise the default for the private folders.
            unnamed = 0 if key == "limits.disk" else _DEFAULT_LIMITS.get(key, value)
            return bool(value <= self._ceiling.get(key, unnamed))
        return not key.startswith("caller.") and bool(value == self._ceiling.get(key))

    def _omissions(self, asked: Settings) -> Iterator[str]:
        """The ceiling's restrictions that the request lacks."""
        ceiling = self._ceiling
        if "workspace" in asked and "mode" not in asked and self._mode != "direct":
            yield f'"mode" must be at most "{self._mode}"'
        for key in (f"limits.{name}" for name in _LIMITS):
            if key in ceiling and key not in asked:
                yield f'"{key}" must be set, to at most {ceiling[key]}'
        if _LEVELS.index(asked.get("audit.level", "full")) < _LEVELS.index(
            least := ceiling.get("audit.level", "full")
        ):
            yield f'"audit.level" must be at least "{least}"'
        if "exec.allow" in ceiling and "exec.allow" not in asked:
            yield '"exec.allow" must be set'
        # Without one, the host's system folders show.
        if "image" in ceiling and "image" not in asked:
            yield f'"image" must be {quote(ceiling["image"])}'
        yield from self._file_omissions(asked)

    def _file_omissions(self, asked: Settings) -> Iterator[str]:
        for key in ("files.deny", "files.protect"):
            for glob in self._ceiling.get(key, ()):
                applies = glob[0] == "/" or (glob[0] != "!" and "workspace" in asked)
                if applies and glob not in asked.get(key, ()):
                    yield f'"{key}" must have {quote(glob)}'

    def _network_omissions(self, asked: Settings) -> Iterator[str]:
        reached, held, denied = (_rules(asked, kind) for kind in ("allow", "ask", "deny"))
        for kind, rivals, kept in (
            ("ask", reached, _restrictions(held) + denied),
            ("deny", reached + held, denied),
        ):
            for rule in _restrictions(self._rules(kind)):
                # A rule for an address holds for every name that leads to it.
                is_wide = hosts.range_of(rule.host) or rule.host == hosts.INTERNET
                if rule not in kept and any(
                    _share_port(rule, rival) and (is_wide or hosts.overlap(rule.host, rival.host))
                    for rival in rivals
                ):
                    yield f'"network.{kind}" must have {quote(rule.text)}'
        # Without these, the same names would lead to other servers.
        names = [rule.host for rule in reached + held if not hosts.range_of(rule.host)]
        for name in self._ceiling.get("network.hosts", {}).keys() - asked.get("network.hosts", {}):
            if any(hosts.overlap(name, other) for other in names):
                yield f'"network.hosts" must have {quote(name)}'
        resolver = self._ceiling.get("network.resolver")
        if names and resolver and "network.resolver" not in asked:
            yield f'"network.resolver" must be {quote(resolver)}'

    def _may_read(self, path: str, workspace: str | None) -> bool:
        if self._is_unguarded(path, workspace):
            return False
        if path in self._paths("read") + self._paths("write"):
            return True
        # A part of these could be swapped for a symlink, or lie under a guard of the whole.
        mounts = (it for it in self._ceiling.get("files.mounts", ()) if it.get("write"))
        written = (*self._paths("write"), *(_path(it, self._workspace) for it in mounts))
        changeable = [os.path.realpath(it) for it in (*written, self._workspace) if it]
        resolved = resolve_path(path)
        return (
            ".." not in path.split("/")
            and not any(within(step, changeable) for step in resolved.steps)
            and not self._is_unguarded(path, None)
            and within(resolved.real, map(os.path.realpath, self._paths("read")))
        )

    def _is_unguarded(self, path: str, workspace: str | None) -> bool:
        """The defaults and the relative globs guard the workspace only while it is one."""
        if not self._workspace or workspace == self._workspace:
            return False
        one, other = os.path.realpath(path), os.path.realpath(self._workspace)
        return within(one, [other]) or within(other, [one])

    def _may_write(self, grant: Any, workspace: str | None) -> bool:
        if self._is_unguarded(_path(grant, workspace), workspace):
            return False
        named = [
            it
            for it in self._ceiling.get("files.write", ())
            if _path(it, self._workspace) == _path(grant, workspace)
        ]
        return any(_discards(grant) or not _discards(it) for it in named)

    def _may_mount(self, mount: dict[str, Any], workspace: str | None) -> bool:
        source = _path(mount, workspace)
        return not self._is_unguarded(source, workspace) and any(
            (_path(it, self._workspace), it["target"]) == (source, mount["target"])
            and mount.get("write", False) <= it.get("write", False)
            for it in self._ceiling.get("files.mounts", ())
        )

    def _paths(self, kind: str) -> list[str]:
        return [_path(grant, self._workspace) for grant in self._ceiling.get(f"files.{kind}", ())]

    def _covers(self, rule: Rule, *kinds: str) -> bool:
        wider = (it for kind in kinds for it in self._rules(kind))
        return covers(wider, rule, self._ceiling.get("network.hosts", {}))

    def _rules(self, kind: str) -> list[Rule]:
        return self._parsed[kind]


def _may_use(asked: dict[str, Any], ceiling: dict[str, Any] | None) -> bool:
    if ceiling is None or "value" in asked:
        return False
    wider, narrower = (list(map(parse_rule, it.get("send_to", ()))) for it in (ceiling, asked))
    return not wider or (bool(narrower) and all(covers(wider, rule) for rule in narrower))


def _rules(settings: Settings, kind: str) -> list[Rule]:
    return [
        parse_rule(text, denying=kind == "deny") for text in settings.get(f"network.{kind}", ())
    ]


def _restrictions(rules: list[Rule]) -> list[Rule]:
    """The rules, each with the ports that it restricts: all, if it names none."""
    return [replace(rule, ports=()) if rule.is_portless else rule for rule in rules]


def _share_port(one: Rule, other: Rule) -> bool:
    return not (one.ports and other.ports) or bool(set(one.ports) & set(other.ports))


def _name(item: Any) -> str:
    return str(item.get("path", item.get("source")) if isinstance(item, dict) else item)


def _path(grant: Any, workspace: str | None) -> str:
    return os.path.join(workspace or "/", _name(grant)).rstrip("/") or "/"


def _discards(grant: Any) -> bool:
    return isinstance(grant, dict) and bool(grant.get("discard"))


def _text(settings: Settings) -> str:
    return json.dumps(nest(settings))


def _refuse(faults: list[str]) -> None:
    if faults:
        raise NotAuthorized(f"above the token's ceiling: {'; '.join(faults[:8])}")
