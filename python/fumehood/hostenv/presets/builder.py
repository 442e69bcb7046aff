"""What presets share: the reading of the user's settings, and the rights that follow from them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from fumehood._base.quoting import escape
from fumehood._base.symlinks import resolve_path
from fumehood.errors import PolicyError
from fumehood.hostenv import caller
from fumehood.hostenv.paths import within
from fumehood.policy import network, secrets
from fumehood.policy.placeholders import placeholder
from fumehood.policy.validate import Settings

_MAX_FILE = 1024**2
# What clients leave as it is, less the "*" that a rule would take for a wildcard.
_SAFE_IN_PATH = "/%:@!$&'()+,;="


class PresetBuilder:
    def __init__(
        self,
        environ: Mapping[str, str],
        writable: Sequence[str],
        *,
        bare: bool,
        has_callers_home: bool,
    ) -> None:
        self.environ = environ
        self.home = caller.home_folder(environ) or "/"
        # In the shape of the wire.
        self.settings: Settings = {"caller.gateway": True}
        # The files that were read. They may hold credentials.
        self.sources: list[str] = []
        self._writable = [os.path.realpath(path) for path in writable]
        self._bare = bare
        self._has_caches = has_callers_home and self.home != "/"

    def believes(self, path: str) -> bool:
        """Whether it is a file that the sandbox cannot change."""
        if not (path.startswith("/") and os.path.isfile(path)):
            return False
        return not any(within(it, self._writable) for it in resolve_path(path).controlling_paths)

    def read(self, path: str, parse: Callable[[str], Any]) -> Any:
        return self._parsed(path, parse, self.sources)

    def _parsed(self, path: str, parse: Callable[[str], Any], noted: list[str]) -> Any:
        """A file that is missing, or that the sandbox could change, counts as empty."""
        if not self.believes(path):
            return parse("")
        noted.append(resolve_path(path).real)
        try:
            with open(path, encoding="utf-8-sig") as file:
                if len(text := file.read(_MAX_FILE + 1)) <= _MAX_FILE:
                    return parse(text)
            cause: str | None = "it is larger than 1 MiB"
        except OSError as error:
            cause = error.strerror
        except ValueError:
            # The parser's own words may quote a password.
            cause = "it is malformed"
        raise PolicyError(f"{escape(path)}: a preset cannot read this file ({cause}); mend it")

    def set(self, name: str, value: str | None) -> None:
        if value:
            self.settings.setdefault("env.set", {})[name] = value

    def cache(self, variable: str, tool: str) -> None:
        """In the private home, apart from the tool's usual folder, which a grant may show."""
        if self._has_caches:
            self.set(variable, f"{self.home}/.fumehood-caches/{tool}")

    def trust(self, path: str | None) -> None:
        if not path:
            return
        if found := self._parsed(self.expanded(path), network.CERTIFICATE.findall, []):
            self.settings["network.ca"] = "\n".join([*found, self.settings.get("network.ca", "")])

    def expanded(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~/") else path

    def registry(self, url: str, *queries: str) -> str | None:
        """Allows reading from its server, and `POST` to the `queries` below the URL.

        Gives the URL for use inside, or None if it names no web server.
        """
        if not url.lower().startswith(("http://", "https://")):
            return None
        try:
            parts, origin = urlsplit(url), _origin(url)
            place = origin + quote(parts.path.rstrip("/"), safe=_SAFE_IN_PATH)
            wanted = [f"GET {origin}", *(f"POST {place}/{query}" for query in queries)]
            rules = list(map(network.rule, wanted))
        except ValueError:
            raise PolicyError(
                "a registry's URL in your package tools' settings is malformed; mend it, "
                "and write special characters in a password as %XX"
            ) from None
        self.settings.setdefault("network.allow", []).extend(rules)
        # Without a password, the name is the token.
        name = f"{parts.username}:" if parts.password else ""
        mark = self.secret(unquote(parts.password or parts.username or ""), url)
        return origin.replace("//", f"//{name}{mark}@" if mark else "//") + parts.path

    def secret(self, value: str | None, url: str, *, beside: bool = True) -> str | None:
        """Gives a placeholder, good for reading below the URL, and if `beside`, next to it.

        Under a token there is none, since its ceiling admits only registered secrets.
        """
        if self._bare or not value:
            return None
        path = urlsplit(url).path.rstrip("/")
        place = _origin(url) + (path.rpartition("/")[0] if beside else path)
        try:
            send_to = [secrets.destination(f"{verb} {place}/*") for verb in ("GET", "HEAD")]
            keys = {"value": secrets.credential(value), "send_to": send_to}
        except ValueError as error:
            raise PolicyError(f"your credential for {escape(place)}: {error}") from None
        held = self.settings.setdefault("secrets", {})
        held[name := f"FUMEHOOD_REGISTRY_{len(held) + 1}"] = keys
        return placeholder(name, value)


def _origin(url: str) -> str:
    parts = urlsplit(url)
    server = parts.netloc.rpartition("@")[2]
    if parts.hostname == "localhost":
        # Inside, that name is the sandbox itself.
        server = "127.0.0.1" + server[len("localhost") :]
    return f"{parts.scheme}://{server}"


def field(table: object, name: str, kind: type) -> Any:
    """The entry of a parsed table, or an empty one if it is missing or of another kind."""
    value = table.get(name) if isinstance(table, dict) else None
    return value if isinstance(value, kind) else kind()
