"""From the caller's policy and a service's keys to the policy of that service's sandbox."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fumehood.compose.bounds import Bounds
from fumehood.compose.model import Model, Service
from fumehood.errors import PolicyError
from fumehood.hostenv.policy import Policy
from fumehood.policy.hosts import INTERNET

# The compose file says these for each service.
_OWN_KEYS = ("image", "home", "exec", "hostname", "volumes")
# Without a limit in the policy, a file can lower this one, and not raise it.
_DEFAULT_LIMITS = {"processes": 4096}


def inherited_policy(policy: Policy, bounds: Bounds) -> Policy:
    """What each service gets without asking. Grants only bound what a file may ask for."""
    keys = policy.to_dict()
    for key in keys.keys() & _OWN_KEYS:
        raise PolicyError(
            f'"{key}" has no meaning for a compose project; remove it from the policy'
        )
    if keys.get("mode", "direct") not in ("direct", "empty", "image"):
        raise PolicyError('"mode" has no meaning for a compose project; remove it from the policy')
    mounts = [
        it | {"source": os.path.join(bounds.base, os.path.expanduser(it["source"]))}
        for it in keys.get("files", {}).get("mounts", ())
    ]
    files = {"mounts": mounts, "deny": bounds.globs("deny"), "protect": bounds.globs("protect")}
    variables = {"set": keys.get("env", {}).get("set")}
    keys |= {"workspace": None, "gpu": None, "files": files, "env": variables}
    return Policy.from_dict(keys).protecting(policy, *bounds.files)


def service_policy(
    model: Model, service: Service, image_id: str, volumes: Sequence[Mapping[str, Any]]
) -> Policy:
    keys, settings = model._policy.to_dict(), service._settings
    network = keys.get("network", {})
    if model._is_offline or not settings.reaches_outside:
        # Its `deny` rules still hold for other services' names, and for later grants.
        keys |= {"network": {"deny": network.get("deny")}, "secrets": None, "extends": None}
    elif not (network.keys() & {"allow", "ask"} or "extends" in keys):
        keys["network"] = network | {"allow": [INTERNET]}
    # A secret's variable holds its placeholder, which an empty value must not replace.
    secrets = keys.get("secrets") or ()
    variables = {name: it for name, it in service.environment.items() if it or name not in secrets}
    limits, files = keys.get("limits", {}), keys.get("files", {})
    for name, value in settings.limits.items():
        most = limits.get(name) or _DEFAULT_LIMITS.get(name)
        limits[name] = min(value, most or value)
    binds = [{"source": it.source, "target": it.target, "write": it.write} for it in settings.binds]
    files["mounts"] = [*files.get("mounts", ()), *binds]
    keys |= {
        "image": image_id,
        "mode": "image",
        "hostname": settings.hostname,
        "gpu": settings.gpu,
        "volumes": volumes,
        "files": files | {"sockets": settings.sockets, "devices": settings.devices},
        "env": {"set": keys.get("env", {}).get("set", {}) | variables},
        "limits": limits,
    }
    return Policy.from_dict(keys).protecting(model._policy)


def build_policy(model: Model) -> Policy:
    """A Dockerfile's commands see none of the host's files."""
    return Policy.from_dict(model._policy.to_dict() | {"files": None}).protecting(model._policy)
