"""Pulls from a real registry on loopback."""

import base64
import json
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest

import fumehood
from fumehood import Policy, PolicyError
from fumehood.client import autostart
from fumehood.daemon.images.registry import pull
from support import debian
from support.common import cli
from support.debian import entry, oci_layout, tar

pytestmark = pytest.mark.once
LOGIN = ("me:dummy", "me:$2b$04$7Svdxozgy6ym0CWNQYdVPeg2BgPla5wxi9G3z156l6fuETrrg.Wn2")


@pytest.fixture
def layout(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    return oci_layout(folder / "layout", [tar(entry("name", b"one"))])


def test_with_a_tag_and_a_digest_the_digest_decides(images, layout, folder):
    digest = json.loads((layout / "index.json").read_text())["manifests"][0]["digest"]
    newer = oci_layout(folder / "newer", [tar(entry("name", b"two"))])
    with debian.registry(layout, folder) as name:
        debian.skopeo_copy(f"oci:{newer}", f"docker://{name}", folder)
        pinned, bare = f"{name}@{digest}", f"{name.removesuffix(':latest')}@{digest}"
        ids = [images.get(it).id for it in (pinned, bare, name)]
        with pytest.raises(PolicyError, match="manifest unknown"):
            images.get(f"{name}@sha256:{'0' * 64}")
    assert ids == [images.get(str(it)).id for it in (layout, layout, newer)]


def test_each_place_for_a_login(layout, folder, monkeypatch):
    places = {
        "REGISTRY_AUTH_FILE": ("a/auth.json", "a/auth.json"),
        "DOCKER_CONFIG": ("b", "b/config.json"),
        "XDG_RUNTIME_DIR": ("c", "c/containers/auth.json"),
        "XDG_CONFIG_HOME": ("d", "d/containers/auth.json"),
    }
    monkeypatch.chdir(folder)
    with debian.registry(layout, folder, LOGIN) as name:
        with pytest.raises(PolicyError, match="unauthorized"):
            pull(name, str(folder / "refused"))
        logins = {name.partition("/")[0]: {"auth": base64.b64encode(LOGIN[0].encode()).decode()}}
        for variable, (value, file) in places.items():
            (folder / file).parent.mkdir(parents=True)
            (folder / file).write_text(json.dumps({"auths": logins}))
            with monkeypatch.context() as patch:
                patch.setenv(variable, value)
                # What a daemon that was started now would have.
                patch.setenv(variable, autostart.environment()[variable])
                pull(name, str(folder / variable))
            assert (folder / variable / "manifest.json").exists()


@contextmanager
def proxy_to(address):
    """An HTTP proxy that takes every plain request to `address`, and opens no tunnel."""
    host, port = address.split(":")

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
            if not head.startswith(b"CONNECT"):
                with socket.create_connection((host, int(port))) as registry:
                    registry.sendall(head + b"Connection: close\r\n\r\n")
                    self.wfile.write(registry.makefile("rb").read())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def test_each_callers_own_proxy_is_used(layout, folder, own_daemon, workspace, monkeypatch):
    """Only the proxy knows the registry's name, and the daemon has started without it."""
    assert cli("daemon", "start").returncode == 0
    with debian.registry(layout, folder) as name, proxy_to(name.partition("/")[0]) as url:
        settings = '[[registry]]\nlocation = "registry.invalid"\ninsecure = true\n'
        (folder / ".config/containers/registries.conf").write_text(settings)
        for variable in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(variable, url)
        monkeypatch.setenv("no_proxy", "")
        assert cli("image", "pull", "registry.invalid/test:latest").returncode == 0
        with fumehood.connect() as hood, hood.sandbox(Policy(image="registry.invalid/test")) as box:
            assert box.read_file("/name") == b"one"
