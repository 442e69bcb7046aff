"""Gives an empty volume the files, owner and mode of the image's folder that it will cover."""

from collections.abc import Mapping
from contextlib import suppress

from fumehood._base.quoting import escape
from fumehood.client.asynchronous.hood import Hood
from fumehood.client.asynchronous.sandboxes import Sandbox
from fumehood.compose.model import ServiceError, Volume
from fumehood.errors import Error
from fumehood.hostenv.policy import Policy

# The image's own programs do the work, in a sandbox that has only the image and the volume.
_PLACE = "/.fumehood-volume"
_COPY = 'held=$(ls -A "$2") && { [ -n "$held" ] || cp -a "$1/." "$2"; }'
_TIMEOUT = 600


async def prepare(
    hood: Hood, image: str, name: str, volume: Volume, limits: Mapping[str, float]
) -> None:
    if not (volume.copy or volume.mode):
        return
    is_new = name not in await hood.volumes()
    mount = {"source": name, "target": _PLACE, "write": True}
    policy = Policy(image=image, mode="image", volumes=[mount], limits=limits)
    try:
        async with hood.sandbox(policy) as box:
            if volume.mode:
                await _run(box, volume, ["chmod", volume.mode, _PLACE])
            elif await _is_folder(box, volume.target):
                await _run(box, volume, ["/bin/sh", "-c", _COPY, "sh", volume.target, _PLACE])
    except BaseException:
        # Half a copy would pass for the whole next time.
        if is_new:
            with suppress(Error):
                await hood.remove_volume(name)
        raise


async def _is_folder(box: Sandbox, path: str) -> bool:
    try:
        await box.read_file(path, limit=0, user="0")
    except OSError as error:
        return isinstance(error, IsADirectoryError)
    return False


async def _run(box: Sandbox, volume: Volume, argv: list[str]) -> None:
    result = await box.run(argv, user="0", cwd="/", timeout=_TIMEOUT)
    if result.exit_code:
        said = result.stderr[-300:].decode(errors="replace").strip()
        cure = "; if the image has no sh, ls or cp, mark it `nocopy`" if volume.copy else ""
        raise ServiceError(escape(f"cannot prepare the volume at {volume.target}: {said}{cure}"))
