"""Builds or pulls the images of a project's services."""

import tempfile
from collections.abc import Callable, Mapping, Sequence

from fumehood.client.asynchronous.hood import Hood
from fumehood.client.values import Image
from fumehood.compose import policies
from fumehood.compose.model import Model, Service, with_dependencies
from fumehood.hostenv.policy import Policy

Progress = Callable[[str], object]

# The values arrive as arguments, so that they stay text.
_SETTINGS = {"WORKDIR": "ARG WORKDIR\nWORKDIR $WORKDIR\n", "USER": "ARG USER\nUSER $USER\n"}


async def build(
    hood: Hood,
    model: Model,
    services: Sequence[str] = (),
    *,
    policy: Policy | None = None,
    bases: Mapping[str, str] | None = None,
    build_args: Mapping[str, str] | None = None,
    no_cache: bool = False,
    pull: bool = False,
    progress: Progress | None = None,
) -> dict[str, Image]:
    """Build or pull the services' images. `up` does this too, and finds the steps cached.

    No image is stored under a name that the file chose, since other projects may use that name.
    Within the project, that name leads to the image that was built.

    Args:
        hood: The connection.
        model: What `load` returned.
        services: Only these, and those that they depend on.
        policy: What RUN may do. The default is the project's policy without its paths.
        bases: As for `Hood.build_image`. They also stand in for a service's `image`.
        build_args: Added to each build's `args`.
        no_cache: Runs every step again.
        pull: Asks the registry again for each image and base.
        progress: Called with each line of progress, which is safe to print.

    Returns:
        Each service's image.

    Raises:
        BuildError: A Dockerfile is malformed or refused, or a step failed.
        PolicyError: An image cannot be fetched.
        NotFound: There is no such service.
    """
    wanted = with_dependencies(model, services)
    named = {it.image for it in wanted if not it._settings.build}
    images: dict[str, Image] = {}
    built: dict[str, str] = {}
    for service in model.services.values():
        if not (how := service._settings.build) or not (
            service in wanted or service.image in named
        ):
            continue
        images[service.name] = image = await hood.build_image(
            how.context,
            dockerfile=how.dockerfile,
            dockerfile_text=how.dockerfile_text,
            build_args={**how.args, **(build_args or {})},
            target=how.target,
            labels=how.labels,
            policy=policy or policies.build_policy(model),
            network="default" if how.has_network else "none",
            bases=built | dict(bases or {}),
            no_cache=no_cache or how.no_cache,
            pull=pull or how.pull,
            progress=progress and _prefixed(service, progress),
        )
        if service.image and "*" not in service.image:
            built[service.image] = image.id
    for service in wanted:
        if service.name in images or not (name := service.image):
            continue
        if service._settings.is_image_trusted or name in built:
            images[service.name] = await hood.inspect_image(built.get(name, name))
        else:
            is_pulled = pull or service._settings.pull
            images[service.name] = await hood.base_image(name, bases=bases, pull=is_pulled)
    return {it.name: images[it.name] for it in wanted}


async def reference_for(hood: Hood, service: Service, image: Image) -> str:
    """The image with the service's user and folder, which thus hold for every command and call."""
    # A root folder that is used in place has no id.
    reference = image.id or str(service.image)
    given = {"WORKDIR": service.working_dir, "USER": service.user}
    if not (arguments := {name: it for name, it in given.items() if it}):
        return reference
    text = "FROM base\n" + "".join(_SETTINGS[name] for name in arguments)
    with tempfile.TemporaryDirectory() as empty:
        derived = await hood.build_image(
            empty, dockerfile_text=text, build_args=arguments, bases={"base": reference}
        )
    return derived.id


def _prefixed(service: Service, progress: Progress) -> Progress:
    return lambda line: progress(f"{service.name}: {line}")
