"""Reads one service of the joined document."""

import math
import os
import re
import signal
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

from fumehood._base.image_reference import parse
from fumehood._base.quoting import closest, quote
from fumehood.compose import refusals, values
from fumehood.compose.bounds import Bounds
from fumehood.compose.model import Bind, Build, Dependency, Service, Settings, Volume
from fumehood.compose.variables import Variables
from fumehood.policy import hosts
from fumehood.policy import values as policy_values

_CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")
_HEALTH_TIMES = ("interval", "timeout", "start_period", "start_interval")
_PORT = re.compile(r"(?:(?:(\[.*\]|[^:]*):)?([0-9-]*):)?([0-9-]+)(?:/(\w+))?")
_MAX_PORTS = 256
_BUILD_KEYS = (
    *("context", "dockerfile", "dockerfile_inline", "args", "labels", "target", "network"),
    *("no_cache", "pull", "platforms"),
    # These change only where the result is stored or found, and not what it holds.
    *("cache_from", "cache_to", "tags", "shm_size"),
)


@dataclass
class Surroundings:
    """What a service can refer to."""

    project: str
    whole: dict[str, Any]
    bounds: Bounds
    variables: Variables
    # By their keys: each network's name, and whether it is internal.
    networks: dict[str, tuple[str, bool]] = field(default_factory=dict)
    # By their keys: each volume's name.
    volumes: dict[str, str] = field(default_factory=dict)


def read_service(
    name: str, keys: dict[str, Any], around: Surroundings, faults: dict[str, str]
) -> Service:
    """Adds each key that is at fault to `faults`, so that one message names them all."""
    reader = _Reader(name, keys, around)
    given = {key: it for key, it in keys.items() if it is not None and key[:2] != "x-"}
    if "network_mode" not in given:
        given.setdefault("networks", {"default": {}})
    # Sorted, so that `environment` overrides `env_file`.
    for key, value in sorted(given.items()):
        try:
            _function_for(reader, key, value)(value)
        except ValueError as error:
            faults[f"services.{name}.{key}"] = str(error)
    if not given.keys() & {"image", "build"}:
        faults[f"services.{name}"] = 'it needs "image" or "build"'
    return Service(
        name=name,
        image=reader.image,
        environment=reader.environment,
        user=reader.user,
        working_dir=reader.working_dir,
        extensions={key: it for key, it in keys.items() if key[:2] == "x-"},
        _settings=reader.settings,
    )


def host_names(*names: str | None) -> list[str]:
    """Leaves out what no resolver could ask for, as a name of more than 63 letters."""
    found = []
    for name in filter(None, names):
        with suppress(ValueError):
            found.append(hosts.canonical(name))
    return [it for it in dict.fromkeys(found) if it != "localhost" and not hosts.address_of(it)]


def signal_number(name: str) -> int:
    if name.isdecimal() and 0 < int(name) <= 64:
        return int(name)
    word = name.upper().removeprefix("SIG")
    if found := re.fullmatch(r"RTMIN\+([12]?[0-9])", word):
        return signal.SIGRTMIN + int(found[1])
    if f"SIG{word}" not in signal.Signals.__members__:
        raise ValueError(f"{quote(name)} is not a signal")
    return signal.Signals[f"SIG{word}"].value


def _function_for(reader: "_Reader", key: str, value: object) -> Callable[[Any], object]:
    unsupported = refusals.UNSUPPORTED.split()
    if key in refusals.NO_EFFECT or (key in unsupported and not value):
        return lambda _: None
    if function := refusals.CHECKS.get(key) or getattr(reader, f"read_{key}", None):
        return function
    if key in unsupported:
        raise ValueError("it is not supported; remove it")
    read = (it.removeprefix("read_") for it in dir(reader) if it.startswith("read_"))
    guess = closest(key, [*read, *refusals.NO_EFFECT, *refusals.CHECKS, *unsupported])
    raise ValueError("unknown key" + (f"; did you mean {quote(guess)}?" if guess else ""))


class _Reader:
    """Has a method `read_KEY` for each key that has an effect."""

    def __init__(self, name: str, keys: dict[str, Any], around: Surroundings) -> None:
        self._name, self._keys, self._around, self._bounds = name, keys, around, around.bounds
        self.image: str | None = None
        self.user: str | None = None
        self.working_dir: str | None = None
        self.environment: dict[str, str] = {}
        self.settings = Settings(hostname=next(iter(host_names(name[:63])), None))

    # The image.

    def read_image(self, value: object) -> None:
        self.image = values.text(value)
        if self._keys.get("build"):
            return
        if parse(self.image).kind != "registry":
            raise ValueError(f"{quote(self.image)} is a path of the host's; name an image")

    def read_build(self, value: object) -> None:
        keys = values.mapping(value, _BUILD_KEYS)
        context, inline = self._bounds.check_tree(keys["context"]), keys.get("dockerfile_inline")
        if inline and "dockerfile" in keys:
            raise ValueError('give "dockerfile" or "dockerfile_inline", not both')
        dockerfile = values.host_path(keys.get("dockerfile", "Dockerfile"), context)
        if (network := values.text(keys.get("network", "default"))) not in ("default", "none"):
            raise ValueError(f'"network" can be "default" or "none", and not {quote(network)}')
        platforms = values.texts(keys.get("platforms"))
        if platforms and not any(map(refusals.is_own_platform, platforms)):
            raise ValueError('this host can build none of its "platforms"')
        self.settings.build = Build(
            context=context,
            dockerfile=None if inline else self._bounds.check(dockerfile),
            dockerfile_text=values.text(inline) if inline else None,
            args={name: it for name, it in keys.get("args", {}).items() if it is not None},
            labels={name: it or "" for name, it in keys.get("labels", {}).items()},
            target=values.text(keys.get("target", "")) or None,
            has_network=network == "default",
            no_cache=values.boolean(keys.get("no_cache", False)),
            pull=values.boolean(keys.get("pull", False)),
        )

    def read_pull_policy(self, value: object) -> None:
        usual = ["always", "missing", "if_not_present", "build"]
        choice = policy_values.choice(*usual, *["never"] * ("build" in self._keys))
        self.settings.pull = choice(value) == "always"

    # The process.

    def read_command(self, value: object) -> None:
        self.settings.command = values.words(value)

    def read_entrypoint(self, value: object) -> None:
        words = values.words(value)
        self.settings.entrypoint = [] if words == [""] else words

    def read_env_file(self, entries: list[object]) -> None:
        for entry in entries:
            keys = values.mapping(entry, ("path", "required", "format"))
            path = self._bounds.check(keys["path"])
            if values.boolean(keys.get("required", True)) or os.path.exists(path):
                is_raw = "format" in keys and bool(policy_values.choice("raw")(keys["format"]))
                known = self._around.variables.with_defaults(dict(self.environment))
                self.read_environment(
                    known.read_env_file(self._bounds.read(path), path, raw=is_raw)
                )

    def read_environment(self, table: dict[str, Any]) -> None:
        for name, value in table.items():
            if value is None:
                self.environment.pop(name, None)
            else:
                self.environment[policy_values.variable_name(name)] = values.text(value)

    def read_user(self, value: object) -> None:
        self.user = values.text(value) or None

    def read_working_dir(self, value: object) -> None:
        self.working_dir = values.inner_path(value) if value else None

    def read_stdin_open(self, value: object) -> None:
        self.settings.stdin_open = values.boolean(value)

    def read_tty(self, value: object) -> None:
        self.settings.tty = values.boolean(value)

    def read_stop_signal(self, value: object) -> None:
        self.settings.stop_signal = str(signal_number(values.text(value)))

    def read_stop_grace_period(self, value: object) -> None:
        self.settings.stop_grace_period = values.seconds(value)

    def read_restart(self, value: object) -> None:
        mode, _, count = values.text(value).partition(":")
        mode = "no" if mode == "false" else mode
        policy_values.choice("no", "always", "unless-stopped", "on-failure")(mode)
        self.settings.restarts = 0 if mode == "no" else values.integer(count or "0") or math.inf
        self.settings.restarts_always = mode in ("always", "unless-stopped")

    def read_healthcheck(self, value: object) -> None:
        keys = values.mapping(value, ("test", "disable", "retries", *_HEALTH_TIMES))
        times = {key: values.seconds(keys[key]) for key in _HEALTH_TIMES if key in keys}
        # Zero stands for the image's value.
        health: dict[str, Any] = {key: it for key, it in times.items() if it}
        if (retries := values.integer(keys.get("retries", "0"))) > 0:
            health["retries"] = retries
        if values.boolean(keys.get("disable", False)):
            health["test"] = ("NONE",)
        elif isinstance(test := keys.get("test"), str):
            health["test"] = ("CMD-SHELL", values.text(test))
        elif test:
            health["test"] = words = tuple(values.texts(test))
            if words[0] != "NONE" and (words[0] not in ("CMD", "CMD-SHELL") or not words[1:]):
                raise ValueError('"test" must be NONE, or CMD or CMD-SHELL and then a command')
        self.settings.health = health

    def read_depends_on(self, table: dict[str, Any]) -> None:
        for name, value in table.items():
            # `restart` is for updates of the other service, after which this one is started anew.
            keys = values.mapping(value, ("condition", "required", "restart"))
            condition = policy_values.choice(*_CONDITIONS)(keys.get("condition", _CONDITIONS[0]))
            required = values.boolean(keys.get("required", True))
            self.settings.depends_on[name] = Dependency(condition, required)

    # The network.

    def read_container_name(self, value: object) -> None:
        values.text(value)

    def read_hostname(self, value: object) -> None:
        self.settings.hostname = policy_values.hostname(value)

    def read_network_mode(self, value: object) -> None:
        if (mode := values.text(value)) == "host":
            raise ValueError("no policy grants the host's network; remove it, and use --net")
        if mode not in ("none", "bridge", "default"):
            raise ValueError(f"{quote(mode)} is not supported; put the services in one network")
        if "networks" in self._keys:
            raise ValueError('it cannot be given with "networks"')
        self.settings.reaches_outside = mode != "none"

    def read_networks(self, table: dict[str, Any]) -> None:
        container = self._keys.get("container_name") or f"{self._around.project}-{self._name}-1"
        own = map(values.text, (self._name, container, self._keys.get("hostname") or ""))
        names = host_names(*own)
        for key, value in table.items():
            if key not in self._around.networks:
                raise ValueError(f'{quote(key)} is not among the top-level "networks"')
            name, is_internal = self._around.networks[key]
            keys = values.mapping(value, ("aliases", "priority", "gw_priority"))
            self.settings.networks[name] = host_names(*names, *values.texts(keys.get("aliases")))
            self.settings.reaches_outside |= not is_internal

    def read_links(self, value: object) -> None:
        """`loading` adds their aliases to the other services."""
        for link in values.texts(value):
            started = Dependency(_CONDITIONS[0], True)
            self.settings.depends_on.setdefault(link.partition(":")[0], started)

    def read_extra_hosts(self, entries: list[str]) -> None:
        for name, _, address in (it.partition("=") for it in entries):
            if address == "host-gateway":
                self._check_pinned(hosts.canonical(name))
                continue
            entry = str(ip_address(address.strip("[]").partition("%")[0])), hosts.canonical(name)
            self.settings.extra_hosts.append(entry)

    def _check_pinned(self, name: str) -> None:
        """Only the caller can say where a name that is meant for the host leads."""
        pins = self._bounds.keys.get("network", {}).get("hosts", ())
        if not any(hosts.includes(it, name) for it in pins):
            raise ValueError(
                f'"host-gateway" would lead to the host; allow it with --pin {name}=ADDRESS'
            )

    def read_ports(self, value: object) -> None:
        for entry in values.items(value):
            if isinstance(entry, dict):
                known = ("host_ip", "published", "target", "protocol")
                keys = values.mapping(entry, (*known, "mode", "name", "app_protocol"))
                address, outer, inner, protocol = (values.text(keys.get(it, "")) for it in known)
            elif found := _PORT.fullmatch(values.text(entry)):
                address, outer, inner, protocol = found.groups("")
            else:
                raise ValueError(f"{quote(values.text(entry))} is not [[IP:]HOST_PORT:]PORT")
            if protocol not in ("", "tcp"):
                raise ValueError("only TCP ports can be published")
            if address not in ("", "0.0.0.0", "127.0.0.1"):
                raise ValueError(f"ports are published on 127.0.0.1, and not on {quote(address)}")
            inside = _port_range(inner)
            outside = _port_range(outer) if outer.strip("0") else [0] * len(inside)
            if len(inside) != len(outside) or len(self.settings.ports + inside) > _MAX_PORTS:
                raise ValueError(f"expected ranges of one length, and at most {_MAX_PORTS} ports")
            self.settings.ports += zip(inside, outside, strict=True)

    # Files.

    def read_volumes(self, mounts: dict[str, Any]) -> None:
        for target, value in mounts.items():
            kind = policy_values.choice("bind", "volume", "tmpfs")(value.get("type"))
            keys = values.mapping(value, ("type", "source", "read_only", "consistency", kind))
            write = not values.boolean(keys.get("read_only", False))
            if kind == "bind":
                options = values.mapping(keys.get(kind), ("create_host_path", "selinux"))
                create = values.boolean(options.get("create_host_path", False))
                self._bind(keys["source"], target, write, create)
            elif kind == "tmpfs":
                self._tmpfs(target, values.mapping(keys.get(kind), ("mode",)), write)
            else:
                options = values.mapping(keys.get(kind), ("nocopy",))
                copy = not values.boolean(options.get("nocopy", False))
                source = values.text(keys.get("source", ""))
                if source and source not in self._around.volumes:
                    raise ValueError(f'{quote(source)} is not among the top-level "volumes"')
                name = self._around.volumes.get(source)
                self.settings.volumes.append(Volume(name, target, write, copy))

    def read_tmpfs(self, entries: list[str]) -> None:
        for target, _, rest in (it.partition(":") for it in entries):
            flags = [
                it for it in rest.split(",") if it not in ("", "rw", "exec", "nosuid", "nodev")
            ]
            options = values.mapping(dict(it.partition("=")[::2] for it in flags), ("mode",))
            self._tmpfs(values.inner_path(target), options, True)

    def read_configs(self, mounts: dict[str, Any], kind: str = "configs") -> None:
        for target, value in mounts.items():
            name = values.text(values.mapping(value, ("source",)).get("source"))
            if name not in self._around.whole[kind]:
                raise ValueError(f'{quote(name)} is not among the top-level "{kind}"')
            known = ("file", "content", "environment", "name", "labels")
            keys = values.mapping(self._around.whole[kind][name], known)
            if "file" in keys:
                self._bind(keys["file"], target, False, False)
            elif "environment" in keys:
                variable = policy_values.variable_name(keys["environment"])
                self.settings.files[target] = self._around.variables.expand(f"${{{variable}?}}")
            else:
                self.settings.files[target] = values.text(keys.get("content"))

    def read_secrets(self, mounts: dict[str, Any]) -> None:
        self.read_configs(mounts, "secrets")

    def _bind(self, source: str, target: str, write: bool, create: bool) -> None:
        kind = 0
        with suppress(OSError):
            kind = os.stat(source).st_mode
        if stat.S_ISSOCK(kind) or source.endswith("/docker.sock"):
            real = self._bounds.check_socket(source)
            if target not in (real, os.path.normpath(source)):
                raise ValueError(f"a socket can be shown only at its own path, {quote(source)}")
            self.settings.sockets.append(target)
        elif stat.S_ISCHR(kind) or stat.S_ISBLK(kind):
            self.read_devices([f"{source}:{target}"])
        else:
            real = self._bounds.check(source, write=write)
            if create and not kind:
                self._bounds.check(source, write=True)
            self.settings.binds.append(Bind(real, target, write, create))

    def _tmpfs(self, target: str, options: dict[str, Any], write: bool) -> None:
        mode = values.text(options.get("mode", "1777")).removeprefix("0o")
        if not re.fullmatch(r"0?[01]?[0-7]{3}", mode):
            raise ValueError(f"{quote(mode)} is not a mode in octal, such as 755")
        self.settings.volumes.append(Volume(None, target, write, False, mode))

    # Limits and devices.

    def read_mem_limit(self, value: object) -> None:
        if value not in ("0", "-1"):
            self._limit("memory", policy_values.size_limit(value))

    def read_cpus(self, value: object) -> None:
        if cores := values.number(value):
            self._limit("cpu", policy_values.cores(cores))

    def read_pids_limit(self, value: object) -> None:
        if (count := values.integer(value)) > 0:
            self._limit("processes", policy_values.count(count))

    def read_deploy(self, value: object) -> None:
        keys = values.mapping(value, ("resources", "replicas", "labels"))
        refusals.one_replica(keys.get("replicas", "1"))
        resources = values.mapping(keys.get("resources"), ("limits", "reservations"))
        read = {"memory": self.read_mem_limit, "cpus": self.read_cpus, "pids": self.read_pids_limit}
        for key, limit in values.mapping(resources.get("limits"), read).items():
            # Harbor writes ${CPUS} here, and leaves that unset for a task without a limit.
            if limit != "":
                read[key](limit)
        reserved = values.mapping(resources.get("reservations"), ("memory", "cpus", "devices"))
        self.read_gpus(values.items(reserved.get("devices")))

    def read_runtime(self, value: object) -> None:
        if policy_values.choice("runc", "crun", "nvidia")(value) == "nvidia":
            self.read_gpus("all")

    def read_gpus(self, value: object) -> None:
        granted = self._bounds.keys.get("gpu", False)
        for request in [{}] if value == "all" else values.items(value):
            keys = values.mapping(request, ("driver", "count", "device_ids", "capabilities"))
            if "gpu" not in values.texts(keys.get("capabilities", "gpu")):
                raise ValueError('of devices, only those with the capability "gpu" are supported')
            if not granted:
                raise ValueError("it asks for a GPU; allow that with --gpu")
            names = None if granted is True else granted.split(",")
            wanted = values.texts(keys.get("device_ids")) or names
            if (count := values.text(keys.get("count", "all"))) not in ("all", "-1"):
                number = min(values.integer(count), 64)
                wanted = (names or [str(it) for it in range(number)])[:number]
                if len(wanted) < number:
                    raise ValueError(f"it asks for {count} GPUs, and the policy grants fewer")
            if names and not set(wanted or ()) <= set(names):
                raise ValueError("it asks for a GPU that the policy does not grant")
            self.settings.gpu = wanted is None or ",".join(wanted) or False

    def read_devices(self, value: object) -> None:
        for source, *rest in (it.split(":") for it in values.texts(value)):
            self.settings.devices.append(self._bounds.check_device(values.inner_path(source)))
            if rest not in ([], [source], ["rwm"], [source, "rwm"], [source, "rw"]):
                raise ValueError("a device can be shown only at its own path, and for writing")

    def _limit(self, name: str, value: float) -> None:
        self.settings.limits[name] = min(value, self.settings.limits.get(name, value))


def _port_range(text: str) -> list[Any]:
    first, _, last = text.partition("-")
    low, high = values.integer(first), values.integer(last or first)
    if not 0 < low <= high < 65536:
        raise ValueError(f"{quote(text)} is not a port from 1 to 65535, or a range of them")
    return list(range(low, high + 1))
