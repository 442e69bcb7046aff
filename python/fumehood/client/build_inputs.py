"""Gathers what a build starts from: its Dockerfile, its context and the policy of its commands."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fumehood._base.quoting import quote
from fumehood._base.toml import read_text
from fumehood.client.requests import PathOrStr, policy_text
from fumehood.dockerfile.context import Context
from fumehood.dockerfile.syntax import Dockerfile, parse
from fumehood.errors import BuildError, InvalidRequest
from fumehood.hostenv import build_config
from fumehood.hostenv.flags import overlay_keys
from fumehood.hostenv.policy import Policy

# The host's files and variables are no part of a build.
_KEPT_OF_CALLER = ("home", "proxy", "policy_files", "installation", "npmrc", "cargo_config")
_DOWNLOAD = """\
import shutil, sys, urllib.request
try:
    with urllib.request.urlopen(sys.argv[1], timeout=60) as reply, open("file", "wb") as file:
        shutil.copyfileobj(reply, file)
        if reply.length:
            sys.exit("the download was cut short")
except OSError as error:
    sys.exit(str(error))
"""


@dataclass
class BuildInputs:
    dockerfile: Dockerfile
    context: str
    ignore: str
    config: build_config.BuildConfig
    policy: Policy

    def sources(self, patterns: Sequence[str]) -> tuple[str, str]:
        """The stamp and the digest of some of the context's files."""
        context = Context(self.context, self.ignore)
        return context.stamp(patterns), context.digest(patterns)

    @cached_property
    def rights(self) -> str:
        """What of the policy shapes a step's result, so that other policies do not share that."""
        keys = self.policy.to_dict()
        passed = [os.environ.get(name) for name in keys.get("env", {}).get("pass", ())]
        shaping = ("extends", "files", "env", "secrets", "network")
        return digest([keys.get(it) for it in shaping], passed)

    def run_policy(self, image: str, *, has_network: bool) -> str:
        keys = self._wire | {"mode": "image", "image": image}
        dropped = () if has_network else ("network", "secrets")
        return json.dumps({key: value for key, value in keys.items() if key not in dropped})

    def download(self, url: str) -> tuple[str, list[str]]:
        """A policy and a command that fetch a URL into `file`, with the host's Python."""
        python = os.path.realpath(sys.executable)
        read = [{"path": it, "optional": True} for it in (python, f"{sys.base_prefix}/lib")]
        keys = self._wire | {"files": {"read": read}}
        return json.dumps(keys), [python, "-IS", "-c", _DOWNLOAD, url]

    @cached_property
    def _wire(self) -> dict[str, Any]:
        keys: dict[str, Any] = json.loads(policy_text(self.policy))
        keys["caller"] = {key: it for key, it in keys["caller"].items() if key in _KEPT_OF_CALLER}
        return keys


def gather(
    context: PathOrStr,
    dockerfile: PathOrStr | None,
    text: str | None,
    policy: Policy | None,
    network: str,
    bases: Mapping[str, str] | None,
) -> BuildInputs:
    if not os.path.isdir(given := os.fsdecode(context)):
        raise InvalidRequest(f"the context {quote(given)} is not a folder")
    if network not in ("default", "none"):
        raise InvalidRequest('network must be "default" or "none"; a policy allows more')
    if dockerfile is not None and text is not None:
        raise InvalidRequest("give dockerfile or dockerfile_text, and not both")
    folder = os.path.realpath(given)
    name = os.path.normpath(
        f"{given}/Dockerfile" if dockerfile is None else os.fsdecode(dockerfile)
    )
    if text is None:
        ignore = _read(f"{name}.dockerignore", folder)
        if (text := _read(name, folder)) is None:
            raise BuildError(f"there is no {quote(name)}")
    else:
        name, ignore = "Dockerfile", None
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    ignore = _read(f"{folder}/.dockerignore", folder) if ignore is None else ignore
    config = build_config.load(bases)
    policy = _policy(config.policy, policy, has_network=network == "default")
    return BuildInputs(parse(text, name), folder, ignore or "", config, policy)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _read(path: str, context: str) -> str | None:
    if not os.path.lexists(path):
        return None
    # An error about a file of the host's would show a word of it, and a FIFO would never end.
    folder, real = os.path.realpath(os.path.dirname(path)), os.path.realpath(path)
    if not (real.startswith((f"{folder}/", f"{context}/")) and os.path.isfile(real)):
        raise BuildError(f"{quote(path)} is not a regular file, or leads out of the context")
    try:
        return read_text(path, "build")
    except ValueError as error:
        raise BuildError(str(error)) from None


def _policy(shared: Policy | None, given: Policy | None, *, has_network: bool) -> Policy:
    if not isinstance(given, Policy | None):
        raise InvalidRequest("the policy must be a Policy")
    keys = overlay_keys(shared, given.to_dict() if given else {}).to_dict()
    for name in ("workspace", "image", "home", *(() if has_network else ("network", "secrets"))):
        keys.pop(name, None)
    if has_network and not (network := keys.setdefault("network", {})).get("allow"):
        network["allow"] = ["@internet", *network.get("hosts", ())]
    keys.setdefault("audit", {}).setdefault("level", "off")
    return Policy.from_dict(keys | {"mode": "empty"}).protecting(*filter(None, (shared, given)))
