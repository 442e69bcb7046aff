"""A Harbor task's network and variables, within what the caller's policy grants."""

import os
import re
from collections.abc import Mapping

from fumehood import InvalidRequest, Policy
from fumehood._base.quoting import quote
from fumehood.bench.containers.harbor_config import Network
from fumehood.hostenv.allowlists import is_public_range

INTERNET = "@internet"
_REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}", re.DOTALL)
_PUBLIC_NAME = re.compile(r"(\*\.)?([a-z0-9-]+\.)+(?!localhost$)[a-z][a-z0-9-]*")


def rules(network: Network, policy: Policy) -> list[str]:
    """What `network.allow` is to hold. A task can narrow the caller's rules, and not widen them."""
    keys = policy.to_dict()
    has_own = keys.get("network", {}).keys() & {"allow", "ask"} or "extends" in keys
    granted: list[str] = keys.get("network", {}).get("allow", []) if has_own else [INTERNET]
    if network.network_mode != "allowlist":
        return [] if network.network_mode == "no-network" else granted
    allowed = []
    for host in (it.strip().lower().rstrip(".") for it in network.allowed_hosts):
        if host in granted:
            allowed.append(host)
        elif INTERNET in granted and (_PUBLIC_NAME.fullmatch(host) or is_public_range(host)):
            allowed.append(f"[{host}]" if ":" in host else host)
        else:
            raise InvalidRequest(f"allowed_hosts: add {quote(host)} to the policy's network.allow")
    return allowed


def variables(given: Mapping[str, str], policy: Policy) -> dict[str, str]:
    """Harbor fills in `${NAME}` from its own environment. Here the policy must pass that on."""
    keys = policy.to_dict()
    own = keys.get("env", {})
    known = {it: os.environ[it] for it in own.get("pass", ()) if it in os.environ}
    known |= own.get("set", {})
    resolved = {}
    for name, value in given.items():
        if not (found := _REFERENCE.fullmatch(value)):
            resolved[name] = value
        # A sandbox has the secret's placeholder under that name already.
        elif found[1] == name and name in keys.get("secrets", ()):
            continue
        elif (filled := known.get(found[1], found[2])) is None:
            raise InvalidRequest(
                f"it needs the variable {quote(found[1])}; add it to the policy's secrets or env"
            )
        else:
            resolved[name] = filled
    return resolved
