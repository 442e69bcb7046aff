"""Inspect's own checks for a sandbox, unmodified."""

import pytest
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from fumehood.integrations.inspect_ai import FumehoodConfig, FumehoodEnvironment
from support import debian

# Root would pass the permissions that three checks expect to be stopped by.
SETTINGS = {"User": "1000:1000", "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"]}
# The image has no ps, and without one the checks for stray processes could not fail.
PS = b"#!/bin/sh\nfor it in /proc/[0-9]*/cmdline; do tr '\\0\\n' '  ' <$it; echo; done\n"
COMPOSE = """
services:
  other: {image: base, command: sleep infinity}
  default: {build: ., command: sleep infinity, user: "1000:1000", working_dir: /tmp}
"""


@pytest.fixture(
    scope="module",
    params=["image", "compose.yaml", pytest.param("Dockerfile", marks=pytest.mark.long)],
)
def config(request, scratch):
    if request.param != "image":
        request.getfixturevalue("base")
        (task := scratch / "checked-task").mkdir(exist_ok=True)
        (task / "ps").write_bytes(PS)
        (task / "compose.yaml").write_text(COMPOSE)
        steps = "COPY --chmod=755 ps /usr/local/bin/\nWORKDIR /tmp\nUSER 1000:1000\n"
        (task / "Dockerfile").write_text(f"FROM base\n{steps}")
        return str(task / request.param)
    layers = [debian.debian_root(), debian.tar(debian.entry("usr/local/bin/ps", PS, mode=0o755))]
    layout = debian.oci_layout(scratch / "checked", layers, SETTINGS)
    return FumehoodConfig(sandboxes={"default": {"image": f"oci:{layout}"}})


@pytest.fixture
async def sandbox_env(config):
    environments = await FumehoodEnvironment.sample_init("checks", config, {})
    yield environments["default"]
    await FumehoodEnvironment.sample_cleanup("checks", config, environments, False)


async def test_all_fifty_are_here_and_can_see_a_stray_process(sandbox_env):
    assert len(self_check.__all__) == 50
    script = "sleep 300.5 & until ps aux | grep 'sleep 300.5' | grep -v grep; do :; done"
    assert (await sandbox_env.exec(["sh", "-c", script], timeout=30)).success
