"""What compose files describe, once they have been read and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fumehood._base.quoting import escape, one_of, quote
from fumehood.errors import Error, NotFound, PolicyError
from fumehood.hostenv.policy import Policy


class ComposeError(PolicyError):
    """A compose file is malformed, or has keys that are refused. Nothing ran.

    Args:
        message: The cause.
        keys: The keys that are at fault, such as `"services.web.privileged"`.
    """

    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys: tuple[str, ...] = tuple(keys)


class ServiceError(Error):
    """A service could not be started, or failed while another one waited for it."""


def refusal(faults: Mapping[str, str]) -> ComposeError:
    """`faults` has the cause for each key."""
    return ComposeError(". ".join(f"{escape(key)}: {it}" for key, it in faults.items()), [*faults])


@dataclass(frozen=True, kw_only=True)
class Build:
    context: str
    dockerfile: str | None = None
    dockerfile_text: str | None = None
    args: Mapping[str, str] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    has_network: bool = True
    no_cache: bool = False
    pull: bool = False


@dataclass(frozen=True)
class Bind:
    """A file or folder of the host's. `source` has no symlinks."""

    source: str
    target: str
    write: bool
    # Whether a missing source is made, as a folder.
    create: bool = False


@dataclass(frozen=True)
class Volume:
    # None for one that belongs to this service alone, and ends with it.
    name: str | None
    target: str
    write: bool = True
    # Whether it starts with what the image has at `target`.
    copy: bool = True
    # The folder's mode, in octal.
    mode: str = ""


@dataclass(frozen=True)
class Dependency:
    condition: str
    required: bool


@dataclass(frozen=True, kw_only=True)
class Service:
    """One service of a `Model`. Its other attributes are internal.

    Attributes:
        name: Its name in the file.
        image: The image that it names, or `None`.
        environment: The variables that it gets on top of its image's.
        user: The user who runs its commands, or `None` for the image's.
        working_dir: The folder in which they start, or `None` for the image's.
        extensions: Its keys that begin with `x-`. Numbers in them are strings.
    """

    name: str
    image: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str | None = None
    working_dir: str | None = None
    extensions: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _settings: "Settings" = field(repr=False)

    @property
    def context(self) -> str | None:
        """The folder from which its image is built, or `None` if it only names one."""
        return self._settings.build.context if self._settings.build else None

    @property
    def dockerfile(self) -> str | None:
        """The path of its Dockerfile, or `None` if it has none or an inline one."""
        return self._settings.build.dockerfile if self._settings.build else None

    @property
    def host_paths(self) -> dict[str, bool]:
        """The host's files and folders that it mounts, each with whether it can write there."""
        binds = sorted(self._settings.binds, key=lambda it: it.write)
        return {it.source: it.write for it in binds}

    @property
    def host_names(self) -> set[str]:
        """The names by which other services find it."""
        return {name for names in self._settings.networks.values() for name in names}

    @property
    def limits(self) -> dict[str, float]:
        """The `memory`, `cpu` and `processes` that the file gives it, as in a policy."""
        return dict(self._settings.limits)

    @property
    def reaches_outside(self) -> bool:
        """Whether the file lets it reach more than the project's own services."""
        return self._settings.reaches_outside


@dataclass(kw_only=True)
class Settings:
    """How a service is built and run."""

    build: Build | None = None
    # The caller named the image, so it may be a path.
    is_image_trusted: bool = False
    pull: bool = False
    command: list[str] | None = None
    entrypoint: list[str] | None = None
    # Fields of `HealthCheck`, which replace the image's.
    health: dict[str, Any] = field(default_factory=dict)
    depends_on: dict[str, Dependency] = field(default_factory=dict)
    # Its names in each of the project's networks.
    networks: dict[str, list[str]] = field(default_factory=dict)
    reaches_outside: bool = False
    hostname: str | None = None
    # Each has an address and a name.
    extra_hosts: list[tuple[str, str]] = field(default_factory=list)
    # Each has the port inside, and the host's or 0.
    ports: list[tuple[int, int]] = field(default_factory=list)
    binds: list[Bind] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    # The text of each, by its path inside.
    files: dict[str, str] = field(default_factory=dict)
    sockets: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    gpu: bool | str = False
    limits: dict[str, float] = field(default_factory=dict)
    # How often it is started again after it fails, and whether also after it succeeds.
    restarts: float = 0
    restarts_always: bool = False
    stdin_open: bool = False
    tty: bool = False
    stop_signal: str = ""
    stop_grace_period: float = 10


@dataclass(frozen=True, kw_only=True)
class Model:
    """The services that compose files describe, which `load` returns.

    Attributes:
        name: The project's name.
        directory: The folder from which relative paths start.
        services: The services of the active profiles, each after those that it depends on.
        extensions: The top-level keys that begin with `x-`. Numbers in them are strings.
    """

    name: str
    directory: str
    services: Mapping[str, Service]
    extensions: Mapping[str, Any] = field(repr=False)
    # What each service inherits of the caller's, with the compose files protected.
    _policy: Policy = field(repr=False)
    _is_offline: bool = False

    def changed(
        self,
        *,
        name: str | None = None,
        images: Mapping[str, str] | None = None,
        paths: Mapping[str, str] | None = None,
        has_limits: bool = True,
    ) -> "Model":
        """Return a copy, as for one of many runs of a project. The new values are not checked.

        Args:
            name: The copy's name.
            images: For some services, an image to run in place of their own, named as in a policy.
            paths: For some `host_paths` and contexts, another path, which has no symlinks.
            has_limits: Whether the services keep their `limits`. The policy's hold in any case.
        """
        services, moved = {}, paths or {}
        for key, service in self.services.items():
            old, image = service._settings, (images or {}).get(key)
            binds = [replace(it, source=moved.get(it.source, it.source)) for it in old.binds]
            new = replace(old, binds=binds, limits=old.limits if has_limits else {})
            if image:
                new.build, new.is_image_trusted = None, True
            elif how := old.build:
                new.build = replace(how, context=moved.get(how.context, how.context))
            services[key] = replace(service, image=image or service.image, _settings=new)
        return replace(self, name=name or self.name, services=services)


def with_dependencies(model: Model, names: Sequence[str]) -> list[Service]:
    """In the model's order. No names means all."""
    wanted = set(names or model.services)
    for name in wanted - model.services.keys():
        raise NotFound(f"no service {quote(name)}; the project has {one_of(model.services)}")
    for service in reversed([*model.services.values()]):
        if service.name in wanted:
            wanted |= service._settings.depends_on.keys()
    return [it for it in model.services.values() if it.name in wanted]
