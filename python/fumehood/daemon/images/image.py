"""An image in the store: a root folder, and the layers that a build has put on it."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")


@dataclass(frozen=True)
class Image:
    # Empty for a root folder that is used in place.
    id: str
    # The lowest layer.
    root: str
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = "/"
    user: str = ""
    # The `config` object of its OCI configuration. Format 1 did not keep it.
    config: dict[str, Any] | None = None
    # For a built image, the id of the one whose root it uses, which is empty for `scratch`.
    base: str | None = None
    # Folders of the layer store, the newest first.
    layers: tuple[str, ...] = ()
    # For the result of a build's step, its key in the cache.
    step: str = ""
    created: float = field(default=0, compare=False)

    @property
    def folders(self) -> list[str]:
        """Every layer's files, the newest first."""
        return [*(f"{layer}/files" for layer in self.layers), self.root]

    @cached_property
    def filled_temporary_folders(self) -> list[str]:
        """A private folder would hide what the image has in these."""
        return [it for it in TEMPORARY_FOLDERS if any(_is_filled(top + it) for top in self.folders)]


def settings(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of an `Image` that its configuration decides."""
    return {
        "env": dict(it.split("=", 1) for it in config.get("Env") or () if it.find("=") > 0),
        "cwd": os.path.join("/", config.get("WorkingDir") or ""),
        "user": config.get("User") or "",
        "config": config,
    }


def _is_filled(folder: str) -> bool:
    """Nothing changes a layer any more, so it is enough to see once that no symlink leads there."""
    if os.path.islink(os.path.dirname(folder)) or os.path.islink(folder):
        return False
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False
