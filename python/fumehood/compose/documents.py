"""Joins compose files into one document, following `extends` and `include`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fumehood._base.quoting import escape, quote
from fumehood.compose import values, yaml_file
from fumehood.compose.bounds import Bounds
from fumehood.compose.merging import merge, normalize
from fumehood.compose.model import ComposeError, refusal
from fumehood.compose.variables import Variables
from fumehood.compose.yaml_file import Document

RESOURCES = ("services", "networks", "volumes", "configs", "secrets")
_MAX_CHAIN = 16


@contextmanager
def at(key: str) -> Iterator[None]:
    """Names the key in a ValueError's place."""
    try:
        yield
    except ValueError as error:
        raise refusal({key: str(error)}) from None


def from_mapping(keys: Mapping[str, Any]) -> Document:
    """The caller's own values. Dollar signs are doubled, so that they stay text."""

    def plain(value: object) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(it) for key, it in value.items()}
        if isinstance(value, list | tuple):
            return [plain(it) for it in value]
        return value if isinstance(value, bool | None) else str(value).replace("$", "$$")

    return Document(plain(keys))


class Documents:
    """Reads the files of one project, or of one `include`. Relative paths start from `base`."""

    def __init__(self, bounds: Bounds, variables: Variables, base: str, depth: int = 0) -> None:
        self._bounds, self._variables, self._base, self._depth = bounds, variables, base, depth
        self._extended: dict[str, Document] = {}

    def join(self, documents: Sequence[Document]) -> dict[str, Any]:
        whole: dict[str, Any] = {kind: {} for kind in RESOURCES}
        for document in documents:
            whole = merge(whole, self._resolve(document), document.replaced)
        for service in whole["services"].values():
            self._complete(service, self._base)
        return whole

    def _resolve(self, document: Document) -> dict[str, Any]:
        own = Document(self._variables.interpolate(document.keys), document.replaced)
        keys = dict(own.keys)
        for kind in RESOURCES:
            with at(kind):
                keys[kind] = {name: it or {} for name, it in values.mapping(keys.get(kind)).items()}
        keys["services"] = {it: self._service(own, it, self._base, ()) for it in keys["services"]}
        for kind in ("configs", "secrets"):
            for name, it in keys[kind].items():
                with at(f"{kind}.{name}"):
                    if "file" in values.mapping(it):
                        it["file"] = values.host_path(it["file"], self._base)
        included: dict[str, Any] = {}
        with at("include"):
            for entry in values.items(keys.pop("include", None)):
                _add(included, self._include(entry))
        return dict(merge(included, keys, document.replaced))

    def _service(
        self, document: Document, name: str, base: str, chain: tuple[tuple[int, str], ...]
    ) -> dict[str, Any]:
        service = normalize(name, document.keys["services"][name], base)
        if not (parent := service.pop("extends", None)):
            return service
        with at(f"services.{name}.extends"):
            if (link := (id(document), name)) in chain or len(chain) > _MAX_CHAIN:
                raise ValueError(f"it leads in a circle, or through over {_MAX_CHAIN} services")
            parent = {"service": parent} if isinstance(parent, str) else parent
            parent = values.mapping(parent, ("service", "file"))
            source, folder, wanted = document, base, values.text(parent.get("service"))
            if "file" in parent:
                path = values.host_path(parent["file"], base)
                source, folder = self._extended_file(path), os.path.dirname(path)
            if wanted not in values.mapping(source.keys.get("services")):
                raise ValueError(f"there is no service {quote(wanted)}")
        inherited = self._service(source, wanted, folder, (*chain, link))
        if "build" in inherited and folder != base:
            inherited["build"].setdefault("context", folder)
        replaced = [it[2:] for it in document.replaced if it[:2] == ("services", name) and it[2:]]
        return dict(merge(inherited, service, replaced))

    def _extended_file(self, path: str) -> Document:
        if (real := os.path.realpath(path)) not in self._extended:
            document = yaml_file.parse(self._bounds.read(path), path)
            document.keys = self._variables.interpolate(document.keys)
            self._extended[real] = document
        return self._extended[real]

    def _include(self, entry: object) -> dict[str, Any]:
        entry = {"path": entry} if isinstance(entry, str) else entry
        keys = values.mapping(entry, ("path", "project_directory", "env_file"))
        paths = [values.host_path(it, self._base) for it in values.texts(keys.get("path"))]
        if not paths or self._depth > _MAX_CHAIN:
            raise ValueError(f"it has no path, leads in a circle, or is {_MAX_CHAIN} files deep")
        base = values.host_path(
            keys.get("project_directory", os.path.dirname(paths[0])), self._base
        )
        documents = [yaml_file.parse(self._bounds.read(it), it) for it in paths]
        env_files = [values.host_path(it, self._base) for it in values.texts(keys.get("env_file"))]
        variables = with_env_files(self._variables, self._bounds, env_files, base)
        try:
            whole = Documents(self._bounds, variables, base, self._depth + 1).join(documents)
        except ComposeError as error:
            if self._depth:
                raise
            raise ComposeError(f"{escape(paths[0])}: {error}", error.keys) from None
        # Other keys stay, so that they are refused if they are unknown.
        return {key: it for key, it in whole.items() if key != "name" and key[:2] != "x-"}

    def _complete(self, service: dict[str, Any], base: str) -> None:
        """Settles what depends on this project's own folder and variables."""
        if build := service.get("build"):
            build["context"] = build.get("context") or base
        for table in (service.get("environment") or {}, (build or {}).get("args") or {}):
            for name in [name for name, it in table.items() if it is None]:
                table[name] = self._variables.get(name)


def with_env_files(
    variables: Variables, bounds: Bounds, paths: Sequence[str], base: str, is_callers: bool = False
) -> Variables:
    """Without `paths`, it reads the `.env` in `base`, if there is one."""
    found: dict[str, str] = {}
    for path in paths or filter(os.path.isfile, [f"{base}/.env"]):
        data = bounds.read(path, is_callers=is_callers)
        found |= variables.with_defaults(found).read_env_file(data, path)
    return variables.with_defaults(found)


def _add(whole: dict[str, Any], included: dict[str, Any]) -> None:
    for kind, value in included.items():
        if kind not in RESOURCES:
            whole[kind] = value
            continue
        for name, it in value.items():
            if whole.setdefault(kind, {}).setdefault(name, it) != it:
                raise ValueError(f"two of its files define {escape(f'{kind}.{name}')} differently")
