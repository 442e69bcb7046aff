"""Builds on a real Debian root. A Dockerfile and its context are hostile."""

import asyncio
import json
import os
import subprocess
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import fumehood
from fumehood import BuildError, Policy
from support import debian
from support.common import cli, new_mark, output, sh


@pytest.fixture(scope="module")
def base(hood, scratch):
    layout = debian.oci_layout(scratch / "build-base", [debian.debian_root()], {"Cmd": ["bash"]})
    yield hood.tag_image(str(layout), "build-base").id
    # Only the daemon can remove the files of an image's other users.
    hood.prune_images()


@pytest.fixture
def build(hood, base, workspace):
    def build(text, **keys):
        (workspace / "Dockerfile").write_text(
            text if "FROM" in text else f"FROM build-base\n{text}"
        )
        return hood.build_image(workspace, **{"network": "none"} | keys)

    return build


@pytest.fixture
def run(hood):
    return lambda image, script: output(hood.run(sh(script), Policy(image=image.id, mode="image")))


@pytest.fixture
def server(folder):
    (served := folder / "served").mkdir()
    (served / "page.txt").write_text("served")
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


def exported(hood, image, folder):
    """The names in each of the image's layers."""
    hood.export_image(image.id, layout := folder / new_mark(), layout=True)

    def blob(descriptor):
        return layout / "blobs" / descriptor["digest"].replace(":", "/")

    manifest = blob(json.loads((layout / "index.json").read_text())["manifests"][0])
    layers = json.loads(manifest.read_text())["layers"][1:]
    return [sorted(tarfile.open(blob(it)).getnames()) for it in layers]


def test_stages_users_and_heredocs(build, run, workspace):
    (workspace / "src/deep").mkdir(parents=True)
    for name in ("src/a.txt", "src/deep/b.txt", "src/c.log"):
        (workspace / name).write_text(name)
    (workspace / ".dockerignore").write_text("**/*.log")
    with tarfile.open(workspace / "packed.tgz", "w:gz") as archive:
        archive.add(workspace / "src/deep", "deep")
    image = build(
        """ARG BASE=missing
FROM $BASE AS tools
RUN mkdir /out && cd /out && echo tool > a && chown 7:8 a && chmod 4755 a && ln a b && touch gone
RUN rm /out/gone
FROM missing AS unused
FROM build-base
ARG WORD=default
ENV GREETING="hello $WORD"
RUN useradd -u 1234 app
COPY --from=tools /out /bin/tools
COPY --chown=app --chmod=640 src/*.* /text/
COPY src /src
ADD packed.tgz /unpacked
COPY <<EOF /note
"$GREETING"
EOF
USER app
WORKDIR /work
SHELL ["/bin/bash", "-c"]
RUN cat <<EOF > who
$(id -un) $WORD ${BASH_VERSION:+bash}
EOF
RUN <<EOF
#!/usr/bin/perl
open my $file, ">", "script"; print $file "perl\\n";
EOF
USER root
""",
        build_args={"BASE": "build-base", "WORD": "world"},
    )

    script = "cat /note who script; echo $GREETING $WORD; find /src /unpacked -type f | sort; "
    script += "stat -c '%n %u:%g %a %h' /usr/bin/tools/* /text/*; stat -c %U ."
    assert run(image, script).splitlines() == [
        *('"hello world"', "app world bash", "perl", "hello world"),
        *("/src/a.txt", "/src/deep/b.txt", "/unpacked/deep/b.txt"),
        *("/usr/bin/tools/a 7:8 4755 2", "/usr/bin/tools/b 7:8 4755 2"),
        *("/text/a.txt 1234:1234 640 1", "app"),
    ]


def test_a_layer_holds_what_the_command_wrote_and_nothing_else(hood, build, run, folder):
    paths = "/tmp/a /var/tmp/a /root/a /workspace/a"
    policy = Policy(network={"allow": ["GET https://unused.test/"]})
    text = f"RUN true\nRUN mkdir /workspace; touch {paths}; echo >> /etc/hosts; rm /etc/issue"
    image = build(text, policy=policy, network="default")

    [names] = exported(hood, image, folder)
    assert " ".join(names) == (
        "etc etc/.wh.issue root root/a tmp tmp/a var var/tmp var/tmp/a workspace workspace/a"
    )
    assert run(image, f"ls {paths}")
    assert hood.run(["ls", "/tmp/a", "/var/tmp/a"], Policy(image=image.id)).exit_code == 0


def test_steps_are_cached_by_content(build, run, workspace):
    text = "COPY file /\nRUN cat /proc/sys/kernel/random/uuid > /random"
    (file := workspace / "file").write_text(mark := new_mark())
    first = build(text)
    file.write_text(mark)
    assert build(text).id == first.id

    again = build(text, no_cache=True)
    assert run(again, "cat /random") != run(first, "cat /random") and build(text).id == again.id
    file.write_text("other")
    assert run(build(text), "cat /file") == "other"


def test_a_build_with_another_network_or_proxy_shares_no_step(build):
    text = f"RUN cat /proc/sys/kernel/random/uuid >/{new_mark()}"
    others = [{"network": "default"}, {"build_args": {"HTTP_PROXY": "http://proxy.test"}}]
    first = build(text).id

    assert len({first, *(build(text, no_cache=True, **keys).id for keys in others)}) == 3
    assert build(text).id == first


def test_concurrent_builds_do_the_work_once(base, workspace):
    (workspace / "Dockerfile").write_text(f"FROM build-base\nRUN echo ran | tee /{new_mark()}")
    lines = []

    async def main():
        async with fumehood.aio.connect() as hood:
            start = partial(hood.build_image, ".", network="none", progress=lines.append)
            return await asyncio.gather(*(start() for _ in range(4)))

    assert len({image.id for image in asyncio.run(main())}) == 1 and lines.count("    ran") == 1


def test_mounts_stay_out_of_the_image_and_caches_are_a_contexts_own(hood, build, run, folder):
    mounts = "--mount=type=cache,target=/var/cache --mount=type=tmpfs,target=/new/t"
    text = f"RUN {mounts} --mount=source=Dockerfile,target=/d test -s /d && touch /new/t/a && "
    with pytest.raises(BuildError):
        build(text + "touch /var/cache/first && false")
    image = build(text + "ls /var/cache > /seen")
    (other := folder / "other").mkdir()
    (other / "Dockerfile").write_text(Path("Dockerfile").read_text())

    assert run(image, "cat /seen") == "first\n" and exported(hood, image, folder) == [["seen"]]
    assert run(hood.build_image(other, network="none"), "cat /seen") == ""


def test_no_source_leads_out_of_the_context(build, run, workspace, canary):
    (workspace / "inner").write_text("inner")
    for name, target in (("good", "/inner"), ("file", canary.path), ("up", "../outside")):
        (workspace / name).symlink_to(target)

    assert run(build("COPY good /a\nCOPY . /b"), "cat /a; ! cat /b/file /b/up/canary") == "inner"
    for source in ("file", "up/canary", "../outside/canary", canary.path):
        with pytest.raises(BuildError, match="missing"):
            build(f"COPY {source} /a")
    with pytest.raises(BuildError, match="not the name"):
        build(f"FROM {canary.folder}")
    (workspace / ".dockerignore").symlink_to(canary.path)
    with pytest.raises(BuildError, match="leads out"):
        build("")


def test_no_destination_leads_out_of_the_image(build, run, workspace, canary):
    entries = [debian.symlink("link", canary.folder), debian.entry("link/canary", b"tar")]
    (workspace / "a.tar").write_bytes(debian.tar(*entries, debian.entry("../../up", b"up")))

    image = build(f"RUN ! cat {canary.path}\nADD a.tar /in/\nCOPY Dockerfile /in/link/new")

    assert run(image, f"cat {canary.path} /in/up; ls {canary.folder}") == "tarupcanary\nnew\n"
    assert canary.intact and os.listdir(canary.folder) == ["canary"]


def test_the_policy_decides_what_run_and_add_can_reach(build, run, server):
    keys = {"allow": [f"site.test:{server}"], "hosts": {"site.test": "127.0.0.1"}}
    granted = partial(build, policy=Policy(network=keys), network="default", no_cache=True)
    connect = f"bash -c 'echo > /dev/tcp/site.test/{server}'"
    add = f"ADD http://site.test:{server}/page.txt /got/"

    assert run(granted(f"RUN {connect}\n{add}"), "cat /got/page.txt") == "served"
    only_public = Policy(network=keys | {"allow": ["@internet"]})
    for text, other in [
        (f"RUN {connect}", {"network": "none"}),
        (f"RUN --network=none {connect}", {}),
        (f"RUN {connect}", {"policy": only_public}),
        (add, {"policy": only_public}),
        (add.replace("ADD", "ADD --checksum=sha256:00"), {}),
    ]:
        with pytest.raises(BuildError, match="Dockerfile:2"):
            granted(text, **other)


def test_the_command_line(hood, base, workspace):
    text = 'FROM base\nARG A\nENV A=$A\nENTRYPOINT ["sh", "-c", "echo $A $0"]\nCMD ["cmd"]\n'
    (workspace / "Dockerfile").write_text(text)
    flags = ["image", "build", "--base", "base=build-base", "--network", "none", "."]
    assert cli(*flags, "-t", "mine", "--build-arg", "A=1").returncode == 0

    assert cli("run", "--image", "mine:latest").stdout == b"1 cmd\n"
    assert cli("run", "--image", "mine", "--entrypoint", "--", "given").stdout == b"1 given\n"
    failed = cli(*flags, "-f", "-", input=text + "\nRUN printf '\\033x'; exit 3", text=True)
    assert failed.returncode == 1 and "\033" not in failed.stderr
    assert "Dockerfile:7: RUN printf" in failed.stderr and "exit code 3" in failed.stderr
    assert not [box for box in hood.sandboxes() if "build" in box.labels]


def test_a_service_starts_and_becomes_healthy(hood, build):
    image = build("HEALTHCHECK --interval=1m CMD test -e /up\nCMD touch /up; sleep 300")
    policy = Policy(image=image.id, mode="image")
    with hood.sandbox(policy) as box:
        quick = fumehood.HealthCheck(test=image.config.healthcheck.test, interval=0.01)
        with pytest.raises(fumehood.Unhealthy, match="check failed"):
            box.wait_healthy(check=quick)
        with pytest.raises(fumehood.Unhealthy, match="ended with exit code 1"):
            box.wait_healthy(box.start_entrypoint(["false"]))
        box.wait_healthy(box.start_entrypoint())
        assert box.run(["test", "-e", "/up"]).exit_code == 0


def test_a_prepared_sandbox_is_saved_and_goes_on(hood, base, run, folder):
    with hood.sandbox(Policy(image=base, mode="image")) as box:
        box.write_file("/tmp/one", "1")
        mark = box.snapshot()
        box.write_file("/two", "2")
        image = box.save_image("prepared")
        box.rollback(mark)
        assert output(box.run(sh("cat /tmp/one; ! test -e /two"))) == "1"

    assert run(hood.inspect_image("prepared"), "cat /tmp/one /two") == "12"
    assert exported(hood, image, folder) == [["tmp", "tmp/one"], ["two"]]


def test_the_store_outlives_the_daemon_exports_and_is_pruned(own_daemon, workspace):
    (workspace / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /a/\nCMD a")
    with fumehood.connect() as hood:
        named = hood.build_image(".", tag=["one", "two"])
        unnamed = hood.build_image(".", no_cache=True)
    own_daemon.stop()
    with fumehood.connect() as hood:
        assert hood.build_image(".").id == unnamed.id
        hood.remove_image("two")
        assert hood.prune_images() == [unnamed.id]
        assert [(it.references, it.size) for it in hood.images(sizes=True)] == [
            (("docker://one",), (workspace / "Dockerfile").stat().st_size)
        ]
        hood.export_image("one", "one.tar")
        copy = [debian.program("skopeo"), "copy", "-q", "oci-archive:one.tar", "oci:copied"]
        subprocess.run(copy, check=True)
        imported = hood.inspect_image("./copied")
        assert imported.config == named.config
        with hood.sandbox(Policy(image=imported.id, mode="image")) as box:
            assert box.read_file("/a/Dockerfile").startswith(b"FROM scratch")
            assert hood.prune_images(all=True) == [named.id]
    own_daemon.stop()
    assert os.listdir(f"{own_daemon.places.state}/layers") == []
