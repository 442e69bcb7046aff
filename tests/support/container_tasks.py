"""Small tasks in Harbor's and Terminal-Bench's formats, which need only the tests' Debian root."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import pytest

from fumehood import Hood
from support import debian

_DOCKERFILE = "FROM debian:12\nWORKDIR /app\n"
HARBOR = {
    "task.toml": 'version = "1.0"\n[agent]\ntimeout_sec = 120.0\n',
    "instruction.md": "<!-- canary GUID -->\n\nWrite 42 to answer.\n",
    "environment/Dockerfile": _DOCKERFILE,
    "solution/solve.sh": "#!/bin/bash\necho 42 >answer\n",
    "tests/test.sh": "grep -qx 42 answer; echo $(($? == 0)) >/logs/verifier/reward.txt\n",
}
TERMINAL_BENCH = {
    "task.yaml": "instruction: |-\n  Write 42\n  to answer.\nparser_name: pytest\n",
    "Dockerfile": _DOCKERFILE,
    "docker-compose.yaml": """\
services:
  client:
    build:
      dockerfile: Dockerfile
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
    command: ["sh", "-c", "sleep infinity"]
    environment:
      - TEST_DIR=${T_BENCH_TEST_DIR}
    volumes:
      - ${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}
""",
    "solution.sh": "echo 42 >answer\n",
    "run-tests.sh": "echo '=== short test summary info ==='; bash $TEST_DIR/check.sh\n",
    "tests/check.sh": "grep -qx 42 answer && echo PASSED a.py::b || echo FAILED a.py::b\n",
}


def write(folder: Path, files: Mapping[str, str]) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def use_debian(scratch: Path, hood: Hood) -> Iterator[None]:
    """For a fixture: maps every base to the tests' Debian root."""
    config = scratch / "debian-bases.toml"
    if not config.exists():
        layout = debian.oci_layout(scratch / "bench-base", [debian.debian_root()])
        config.write_text(f'[bases]\n"*" = "oci:{layout}"\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUMEHOOD_BUILD_CONFIG", str(config))
        yield
    # An ordinary user could not remove the files of the images' other users.
    if os.geteuid():
        hood.prune_images()
