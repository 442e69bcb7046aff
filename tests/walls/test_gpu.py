"""`gpu`, by a CDI spec that names a harmless device and a driver that is built here."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

import fumehood
from fumehood import Policy
from support.common import cli, need, output, sh
from support.image_folder import image_folder

WITH_DEVICE = "kind: a.test/gpu\ndevices: [{name: 0, containerEdits: {deviceNodes: [{path: %s}]}}]"
HARMLESS = ("/dev/fuse", "/dev/net/tun", "/dev/autofs", "/dev/kmsg", "/dev/cpu_dma_latency")


@pytest.fixture(scope="module")
def devices():
    found = [path for path in HARMLESS if os.path.exists(path)][:2]
    return found if len(found) == 2 else pytest.skip("the host has too few devices")


@pytest.fixture(scope="module")
def driver(scratch):
    """A library with the link that ldconfig would make, and a program that needs it."""
    (folder := scratch / "gpu-driver").mkdir()
    for source, *flags in (
        (
            "int answer(void) { return 42; }",
            "-shared",
            "-Wl,-soname,libtoy.so.1",
            "-olibtoy.so.5.7",
        ),
        ("int answer(void); int main(void) { return answer(); }", "libtoy.so.5.7", "-otoy-smi"),
    ):
        command = [need("gcc"), "-x", "c", "-", "-x", "none", *flags]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    (folder / "libtoy.so.1").symlink_to("libtoy.so.5.7")
    return folder


@pytest.fixture
def spec(devices, driver, folder, workspace, monkeypatch):
    def hook(*arguments):
        return {"path": "/usr/bin/touch", "args": ["touch", *arguments, f"{folder}/ran"]}

    (folder / "cdi").mkdir()
    monkeypatch.setenv("FUMEHOOD_CDI_DIRS", str(folder / "cdi"))
    nodes = [{"path": f"/dev/toy{index}", "hostPath": it} for index, it in enumerate(devices)]
    return {
        "cdiVersion": "0.6.0",
        "kind": "toy.test/gpu",
        "devices": [
            {"name": str(index), "containerEdits": {"deviceNodes": [node]}}
            for index, node in enumerate(nodes)
        ],
        "containerEdits": {
            "env": ["TOY=yes"],
            "mounts": [
                {"hostPath": f"{driver}/libtoy.so.5.7", "containerPath": "/lib/toy/libtoy.so.5.7"},
                {"hostPath": f"{driver}/toy-smi", "containerPath": "/usr/bin/toy-smi"},
                {"hostPath": "/run/toy/socket", "containerPath": "/run/toy/socket"},
            ],
            "hooks": [
                hook("create-symlinks", "--link", "libtoy.so.1::/lib/toy/libtoy.so"),
                hook("update-ldcache", "--folder", "/lib/toy"),
            ],
        },
    }


def save(text, name="toy.json"):
    path = Path(os.environ["FUMEHOOD_CDI_DIRS"], name)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


@pytest.mark.parametrize("where", ["host", "image"])
def test_the_devices_and_the_driver(hood, scratch, folder, spec, where):
    save(yaml.safe_dump(spec), "toy.yaml") if where == "host" else save(spec)
    image = image_folder(scratch) if where == "image" else None
    script = sh(
        "toy-smi; echo $? $TOY; test -c /dev/toy0 -a -c /dev/toy1 && echo devices;"
        "library=/.fumehood/gpu/lib/libtoy.so; test -f $library && ! touch $library && echo fixed"
    )

    assert output(hood.run(script, Policy(gpu=True, image=image))) == "42 yes\ndevices\nfixed\n"
    assert hood.run(script, Policy(image=image)).stdout == b"127\n"
    assert not (folder / "ran").exists()


def test_a_choice_of_gpus(spec, devices):
    save(spec)
    script = sh('for it; do test -c "$it" && echo "$it"; done; true', *devices)
    for flags, expected in (
        (["--gpu"], devices),
        (["--gpus", "1"], devices[1:]),
        (["--gpus", "toy.test/gpu=0"], devices[:1]),
        ([], []),
    ):
        assert cli("run", *flags, "--", *script, text=True).stdout.split() == expected
    assert b'no GPU "2"' in cli("run", "--gpus", "2", "--", "true").stderr


def test_the_libraries_load_under_a_list_of_programs(hood, spec, driver):
    save(spec)
    policy = Policy(gpu=True, exec={"allow": [driver / "toy-smi"]})

    assert hood.run(["toy-smi"], policy).exit_code == 42


def test_a_spec_in_the_workspace_is_protected(hood, spec, workspace, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_CDI_DIRS", str(workspace / "cdi"))
    (workspace / "cdi").mkdir()
    save(spec)

    assert hood.run(["touch", "cdi/other.json"], Policy(gpu=True)).exit_code
    output(hood.run(["touch", "other.json"], Policy(gpu=True)))


def test_only_gpus_count(hood, spec):
    save(spec | {"kind": "toy.test/disk"})
    # A host with a real GPU has no such one either.
    with pytest.raises(fumehood.Error, match="no GPU"):
        hood.run(["true"], Policy(gpu="toy.test/disk=0"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: [", "cannot read the CDI spec"),
        ("kind: a.test/gpu\ndevices: 1", '"devices" is not a list'),
        (
            WITH_DEVICE % "a",
            "absolute",
        ),
        (
            WITH_DEVICE % "/dev/gone",
            "generate it again",
        ),
    ],
)
def test_a_faulty_spec_is_named(hood, spec, text, message):
    save(text, "toy.yaml")
    with pytest.raises(fumehood.UnsupportedHost, match=message):
        hood.run(["true"], Policy(gpu=True))
