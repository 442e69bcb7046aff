"""The guide's three commands, with a local base image and a scripted model."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from fumehood.bench.agents import load_agents
from support.common import cli
from support.container_tasks import TERMINAL_BENCH, use_debian, write

CHECKOUT = Path(__file__).parents[2]
_SCRIPTED = 'provider = "scripted"\nscript = [{ tool = "shell", command = "echo 42 >answer" }]'


@pytest.fixture(scope="module", autouse=True)
def _bases(scratch, hood):
    yield from use_debian(scratch, hood)


def test_three_commands_lead_to_a_score(workspace):
    guide = (CHECKOUT / "docs/guides/benchmarks.md").read_text()
    commands, agents = re.findall(r"(?s)```\w+\n(.*?)```", guide)[:2]
    install, *others = map(shlex.split, commands.splitlines())
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert re.search(r"\[(.*)]", install[-1])[1] in extras["optional-dependencies"]
    Path("agents.toml").write_text(agents)
    assert load_agents(Path("agents.toml"))
    Path("agents.toml").write_text(agents.partition("provider")[0] + _SCRIPTED)
    write(workspace / "tasks/hello-world", TERMINAL_BENCH)
    write(workspace / "tasks/refused", TERMINAL_BENCH | {"docker-compose.yaml": "other: 1"})

    done = [cli(*it[1:], text=True) for it in others]

    assert [it.returncode for it in done] == [0, 0], [it.stderr for it in done]
    assert all("100" in it.stdout for it in done) and "skipping refused" in done[1].stderr
    assert Path("run/report.html").exists()
