"""The Ray executor, on a cluster that can reach nothing but its own loopback."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import fumehood
from support.common import FUMEHOOD, IS_ROOT, need
from support.container_tasks import HARBOR, use_debian, write


def on_two_nodes(daemons, flags, **variables):
    """Returns what the bench said."""
    apart = [need("unshare"), "--net", "--pid", "--kill-child", "--mount-proc"]
    apart += [] if IS_ROOT else ["--map-root-user"]
    bench = [*FUMEHOOD, "bench", *flags, "--out", "run", "--executor", "ray", "--jobs", "2"]
    script = Path(__file__).with_name("ray_cluster.py")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as short:
        variables |= {"RAY_TMPDIR": short, "PATH": f"{os.environ['PATH']}:/usr/sbin"}
        command = [*apart, sys.executable, script, *daemons, *bench]
        done = subprocess.run(
            command, env=os.environ | variables, stderr=subprocess.PIPE, text=True, timeout=240
        )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.once
@pytest.mark.slow
def test_a_killed_node_loses_no_trial(hood, shared_daemon, own_daemon, task):
    pytest.importorskip("ray")
    agent = 'version = 1\n[agents.a]\ncommand = ["sh", "-c", "sleep 2; echo 42 >answer"]'
    Path("agents.toml").write_text(agent)
    daemons = [f"unix:{it.places.socket}" for it in (shared_daemon, own_daemon)]

    with fumehood.connect() as second:
        on_two_nodes(daemons, ["task", "--agents", "agents.toml", "--trials", "6"])
        on_second = {record.sandbox_id for record in second.records(kind="sandbox")}

    records = [json.loads(line) for line in Path("run/results.jsonl").read_text().splitlines()]
    results = [record for record in records if record["type"] == "result"]
    nodes = json.loads(Path("nodes.json").read_text())
    assert sorted(it["trial"] for it in results if it["passed"]) == list(range(1, 7))
    assert any(record["type"] == "lost" for record in records)
    assert {it["node"] for it in results} == set(nodes)
    for it in results:
        assert (it["sandboxes"]["agent"] in on_second) == (it["node"] == nodes[1])
        assert Path(f"run/traces/{it['id']}.jsonl").stat().st_size


@pytest.mark.once
@pytest.mark.long
def test_an_image_is_built_once_and_reaches_a_node_once(
    hood, scratch, shared_daemon, own_daemon, workspace
):
    pytest.importorskip("ray")
    for name in ("one", "two"):
        dockerfile = "FROM debian:12\nWORKDIR /app\nRUN cat /proc/sys/kernel/random/uuid >built"
        solution = HARBOR["solution/solve.sh"] + "cat built; sleep 1"
        files = HARBOR | {"environment/Dockerfile": dockerfile, "solution/solve.sh": solution}
        write(workspace / "tasks" / name, files)
    daemons = [f"unix:{it.places.socket}" for it in (shared_daemon, own_daemon)]
    flags = ["tasks", "--agent", "reference", "--trials", "3"]

    with contextmanager(use_debian)(scratch, hood), fumehood.connect() as second:
        said = on_two_nodes(daemons, flags, KEEP_NODES="1")
        (stored,) = second.images()
        second.prune_images(all=True)

    records = [json.loads(line) for line in Path("run/results.jsonl").read_text().splitlines()]
    results = [record for record in records if record["type"] == "result"]
    assert len(results) == 6 and all(it["passed"] for it in results)
    assert {it["node"] for it in results} == set(json.loads(Path("nodes.json").read_text()))
    assert said.count("sending the image") == 1
    assert f"docker://fumehood-bench:{results[0]['images']['main'][-64:]}" in stored.references
    traces = (Path(f"run/traces/{it['id']}.jsonl").read_text() for it in results)
    (built,) = {json.loads(it.splitlines()[-1])["answer"] for it in traces}
    assert len(built) == 36
