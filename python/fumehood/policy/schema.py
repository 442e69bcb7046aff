"""Every key of a policy, in one table.

A new key goes here, in `json_schema.py` with its description, and in `wire.ResolvedPolicy`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from fumehood._base.units import parse_duration, parse_size
from fumehood.policy import network, secrets, values


class Key(NamedTuple):
    """What one key holds."""

    # A "grants" list holds paths or tables of GRANT's keys; "variables" maps names to values.
    # A "table" has its (name, value) pairs checked; "secrets" holds tables of SECRET's keys.
    # A "mounts" list holds tables of MOUNT's keys.
    shape: Literal["value", "list", "grants", "mounts", "variables", "table", "secrets"]
    # Checks the value, or each item.
    check: Callable[[object], Any]
    default: Any = None
    # Elsewhere an empty list says the same as an absent one.
    empty_matters: bool = False


Schema = Mapping[str, Key]

# The modes in which no folder of the host's is the workspace.
HOSTLESS_MODES = ("empty", "image")

POLICY: Schema = {
    "version": Key("value", values.version, values.VERSION),
    "extends": Key("list", values.parent),
    "workspace": Key("value", values.path),
    "mode": Key(
        "value", values.choice("direct", "overlay", "read-only", *HOSTLESS_MODES), "direct"
    ),
    "image": Key("value", values.image),
    "home": Key("value", values.home_name),
    "hostname": Key("value", values.hostname),
    "volumes": Key("mounts", values.volume_name, ()),
    "nesting": Key("value", values.boolean, False),
    "gpu": Key("value", values.gpus, False),
    "files.read": Key("grants", values.path, ()),
    "files.write": Key("grants", values.path, ()),
    "files.deny": Key("list", values.glob, ()),
    "files.protect": Key("list", values.glob, ()),
    "files.sockets": Key("grants", values.path, ()),
    "files.devices": Key("grants", values.path, ()),
    "files.mounts": Key("mounts", values.path, ()),
    "files.grantable": Key("value", values.boolean, False),
    "exec.allow": Key("list", values.path, empty_matters=True),
    "env.pass": Key("list", values.variable_name, ()),
    "env.set": Key("variables", values.text, ()),
    "network.allow": Key("list", network.rule, ()),
    "network.ask": Key("list", network.rule, ()),
    "network.deny": Key("list", network.denial, ()),
    "network.hosts": Key("table", network.pin, ()),
    "network.ca_file": Key("value", values.path),
    "network.ask_timeout": Key("value", parse_duration, 300),
    "network.resolver": Key("value", network.resolver),
    "secrets": Key("secrets", values.variable_name, ()),
    "limits.timeout": Key("value", parse_duration),
    "limits.memory": Key("value", values.size_limit),
    "limits.processes": Key("value", values.count),
    "limits.cpu": Key("value", values.cores),
    "limits.disk": Key("value", values.size_limit),
    "limits.output": Key("value", parse_size, 16 * 1024**2),
    "audit.level": Key("value", values.choice("off", "changes", "full", "trace"), "full"),
}

GRANT: Schema = {
    "path": Key("value", values.path),
    "optional": Key("value", values.boolean, False),
    "discard": Key("value", values.boolean, False),
}

MOUNT: Schema = {
    "source": Key("value", values.path),
    "target": Key("value", values.mount_target),
    "write": Key("value", values.boolean, False),
}

SECRET: Schema = {
    "from_env": Key("value", values.variable_name),
    "from_file": Key("value", values.path),
    "send_to": Key("list", secrets.destination),
    "header": Key("value", secrets.header),
    "query": Key("value", secrets.query),
    "path_prefix": Key("value", secrets.path_prefix),
    "placeholder": Key("value", secrets.placeholder),
}
WIRE_SECRET: Schema = {**SECRET, "value": Key("value", secrets.credential)}

# Settings that a preset writes for a tool, and where a sandbox finds them. cargo looks in every
# folder above the one that it runs in.
TOOL_FILES = {"caller.npmrc": "/.fumehood/npmrc", "caller.cargo_config": "/.cargo/config.toml"}

# What a client sends: the policy, and what only the client can know about the caller.
WIRE: Schema = {
    **POLICY,
    **dict.fromkeys(TOOL_FILES, Key("value", values.text)),
    "extends": Key("list", values.resolved_parent),
    "workspace": Key("value", values.absolute_path),
    "network.ca": Key("value", network.certificates),
    "caller.proxy.http": Key("value", values.text),
    "caller.proxy.https": Key("value", values.text),
    "caller.proxy.bypass": Key("value", values.text),
    "caller.gateway": Key("value", values.boolean, False),
    "caller.home": Key("value", values.absolute_path),
    "caller.cwd": Key("value", values.absolute_path),
    "caller.umask": Key("value", values.umask, 0o022),
    "caller.env": Key("variables", values.text, ()),
    "caller.toolchains": Key("list", values.absolute_path, ()),
    "caller.credentials": Key("list", values.absolute_path, ()),
    "caller.git_config": Key("list", values.absolute_path, ()),
    "caller.cdi_dirs": Key("list", values.absolute_path, ()),
    "caller.policy_files": Key("list", values.absolute_path, ()),
    "caller.installation": Key("list", values.absolute_path, ()),
}
