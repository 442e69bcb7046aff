"""Makes images for the tests: a real Debian root, the formats that hold one, and a registry."""

import fcntl
import gzip
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pytest

FIXTURES = Path(__file__).resolve().parents[2] / "target/fixtures"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = "application/vnd.oci.image"
# From before any fixture has set a proxy that forwards nothing.
_ENVIRONMENT = dict(os.environ)

Entry = tuple[tarfile.TarInfo, bytes]
# A tar, or the file that holds one.
Layer = bytes | Path


def program(name: str) -> str:
    found = shutil.which(name, path="/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
    return found or pytest.skip(f"{name} is not installed")


def debian_root() -> Path:
    """A plain tar of the host's Debian release, fit to be a layer. Root builds it, once."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    tarball = FIXTURES / f"debian-{release}-{ARCHITECTURE}.tar"
    if tarball.exists():
        return tarball
    if os.geteuid() != 0:
        pytest.skip(f"only root can build {tarball}; run the tests as root once")
    for folder in (FIXTURES.parent, FIXTURES):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    with open(FIXTURES / "debian.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tarball.exists():
            _bootstrap(release, tarball)
    return tarball


def _bootstrap(release: str, tarball: Path) -> None:
    query = [program("apt-get"), "indextargets", "--format", "$(REPO_URI)"]
    query += ["Origin: Debian", f"Codename: {release}", "Component: main"]
    mirrors = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if not mirrors:
        pytest.skip(f"apt knows no Debian mirror for {release!r}; on Debian, run apt-get update")
    with tempfile.TemporaryDirectory(dir=FIXTURES) as work:
        # What debootstrap mounts goes with the namespace, however it ends.
        command = ["unshare", "--mount", program("debootstrap"), "--variant=minbase"]
        command += ["--include=adduser", release, f"{work}/root", mirrors[0]]
        built = subprocess.run(
            command, capture_output=True, text=True, umask=0o022, env=_ENVIRONMENT
        )
        if built.returncode:
            pytest.skip(f"debootstrap failed: {(built.stdout + built.stderr)[-500:]}")
        pack = ["tar", "--numeric-owner", "--exclude=*.deb", "--exclude=./var/lib/apt/lists/*_*"]
        subprocess.run([*pack, "-cf", "../root.tar", "."], cwd=f"{work}/root", check=True)
        os.chmod(f"{work}/root.tar", 0o644)
        os.rename(f"{work}/root.tar", tarball)


def package_layer(*names: str) -> Path:
    """A layer with these packages, and all that they need beyond the root, in `/debs`."""
    tarball = debian_root().with_suffix(f".{'+'.join(names)}.tar")
    if tarball.exists():
        return tarball
    if os.geteuid() != 0:
        pytest.skip(f"only root can build {tarball}; run the tests as root once")
    with tempfile.TemporaryDirectory(dir=FIXTURES) as work:
        status = "./var/lib/dpkg/status"
        subprocess.run(["tar", "xf", debian_root(), status], cwd=work, check=True)
        os.makedirs(f"{work}/debs/partial")
        command = [program("apt-get"), "install", "-qqyd", "--no-install-recommends", *names]
        settings = {"State::status": f"{work}/{status}", "Cache::archives": f"{work}/debs"}
        settings |= {"Cache::pkgcache": "", "Cache::srcpkgcache": ""}
        command += [f"-oDir::{key}={value}" for key, value in settings.items()]
        subprocess.run(command, check=True, capture_output=True)
        debs = [entry(f"debs/{it.name}", it.read_bytes()) for it in Path(work).glob("debs/*.deb")]
        Path(work, "layer.tar").write_bytes(tar(*debs))
        os.chmod(f"{work}/layer.tar", 0o644)
        os.rename(f"{work}/layer.tar", tarball)
    return tarball


def entry(name: str, data: bytes = b"", **fields: object) -> Entry:
    """A file, or a folder if the name ends in a slash. `fields` are those of `TarInfo`."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def symlink(name: str, target: object) -> Entry:
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name: str, target: object) -> Entry:
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def tar(*entries: Entry, format: int = tarfile.PAX_FORMAT) -> bytes:
    blocks = (info.tobuf(format) + data + bytes(-len(data) % 512) for info, data in entries)
    return b"".join(blocks) + bytes(1024)


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob(folder: Path, kind: str, data: bytes) -> dict:
    """Adds a blob to a layout, and gives its descriptor."""
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (folder / "blobs/sha256" / digest(data)[7:]).write_bytes(data)
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def _contents(layers: Sequence[Layer], config: dict | None, fields: dict) -> tuple[list, bytes]:
    tars = [layer.read_bytes() if isinstance(layer, Path) else layer for layer in layers]
    rootfs = {"type": "layers", "diff_ids": [digest(data) for data in tars]}
    whole = {"architecture": ARCHITECTURE, "os": "linux", "config": config or {}, "rootfs": rootfs}
    return tars, json.dumps(whole | fields).encode()


def oci_manifest(
    folder: Path, layers: Sequence[Layer], config: dict | None = None, **fields: object
) -> dict:
    """Adds an image's blobs to a layout. `fields` replace those at the top of its configuration."""
    tars, configuration = _contents(layers, config, fields)
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": blob(folder, "config.v1+json", configuration),
        "layers": [blob(folder, "layer.v1.tar+gzip", gzip.compress(t, 1, mtime=0)) for t in tars],
    }
    return blob(folder, "manifest.v1+json", json.dumps(manifest).encode())


def oci_index(folder: Path, **tags: dict) -> Path:
    manifests = [
        descriptor | {"annotations": {"org.opencontainers.image.ref.name": tag}}
        for tag, descriptor in tags.items()
    ]
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    return folder


def oci_layout(
    folder: Path, layers: Sequence[Layer], config: dict | None = None, **fields: object
) -> Path:
    """One image, tagged `latest`. `config` holds `Env`, `WorkingDir` and `User`."""
    return oci_index(folder, latest=oci_manifest(folder, layers, config, **fields))


def docker_archive(
    path: Path, layers: Sequence[Layer], config: dict | None = None, name: str = "test:latest"
) -> Path:
    """As `docker save` wrote it before version 25, where a repeated layer is a symlink."""
    tars, configuration = _contents(layers, config, {})
    names = [f"{index:064x}/layer.tar" for index in range(len(tars))]
    image = {"Config": f"{digest(configuration)[7:]}.json", "RepoTags": [name], "Layers": names}
    entries = [
        entry(own, data)
        if own == (first := names[tars.index(data)])
        else symlink(own, f"../{first}")
        for own, data in zip(names, tars, strict=True)
    ]
    entries.append(entry(image["Config"], configuration))
    path.write_bytes(tar(*entries, entry("manifest.json", json.dumps([image]).encode())))
    return path


def skopeo_copy(source: str, destination: str, home: Path, *options: str) -> None:
    command = [program("skopeo"), "copy", "--quiet", *options, source, destination]
    environment = {"HOME": str(home), "XDG_RUNTIME_DIR": str(home), "PATH": os.defpath}
    subprocess.run(command, env=environment, check=True)


@contextmanager
def registry(layout: Path, home: Path, login: tuple[str, str] | None = None) -> Iterator[str]:
    """Serves a layout's image on loopback and gives its name, which works with `home` as HOME.

    `login` is the `USER:PASSWORD` that it asks for, and the same as a line of htpasswd's.
    """
    command = [program("docker-registry"), "serve", "config.yml"]
    with tempfile.TemporaryDirectory() as work, open(f"{work}/log", "w") as log:
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": f"{work}/data"}},
            "http": {"addr": "127.0.0.1:0"},
        }
        if login:
            Path(work, "htpasswd").write_text(login[1])
            settings["auth"] = {"htpasswd": {"realm": "test", "path": f"{work}/htpasswd"}}
        Path(work, "config.yml").write_text(json.dumps(settings))
        with subprocess.Popen(command, cwd=work, env={}, stdout=log, stderr=log) as server:
            try:
                address = _address(server, Path(log.name))
                (home / ".config/containers").mkdir(parents=True, exist_ok=True)
                (home / ".config/containers/registries.conf").write_text(
                    f'[[registry]]\nlocation = "{address}"\ninsecure = true\n'
                )
                name = f"{address}/test:latest"
                options = [f"--dest-creds={login[0]}"] if login else []
                skopeo_copy(f"oci:{layout}", f"docker://{name}", home, *options)
                yield name
            finally:
                server.kill()


def _address(server: subprocess.Popen, log: Path) -> str:
    while not (found := re.search(r"listening on (127\.0\.0\.1:\d+)\D", log.read_text())):
        assert server.poll() is None, log.read_text()
        time.sleep(0.02)
    return found[1]
