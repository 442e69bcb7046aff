"""Runs tasks in Fumehood as a user would: through `fumehood bench`, and through Harbor."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from task_comparison import outcomes
from task_comparison.outcomes import Outcome
from task_comparison.tasks import CannotCompare, Task

Trials = dict[str, Outcome]

_ENVIRONMENT = "fumehood.integrations.harbor:FumehoodEnvironment"
_OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
_CONVERT = """import sys
from harbor.mappers.terminal_bench import TerminalBenchMapper
TerminalBenchMapper().map(*sys.argv[1:])"""


def bench(task: Task, policy: Path | None, out: Path) -> Trials:
    shutil.rmtree(out, ignore_errors=True)
    flags = ["--agent=reference", "--agent=nothing", "--jobs=1", f"--out={out}"]
    flags += [f"--policy={policy}"] if policy else []
    said = _call(sys.executable, "-m", "fumehood", "bench", task.folder, *flags)
    if not (results := out / "results.jsonl").exists():
        raise CannotCompare(f"fumehood bench: {said}")
    found = Trials(solution={"fault": said}, nothing={"fault": said})
    for it in map(json.loads, results.read_text().splitlines()):
        if it["type"] == "result":
            output = (out / "traces" / f"{it['id']}.tests.txt").read_text()
            agent = "solution" if it["agent"] == "reference" else "nothing"
            found[agent] = {"passed": it["passed"], "tests": outcomes.tests_in(output)}
    return found


def convert(python: Path, tasks: list[Task], out: Path) -> Path:
    """Gives a folder with each task in Harbor's format, as Harbor's own mapper writes it."""
    for task in tasks:
        shutil.copytree(task.folder, out / ("tasks" if task.is_harbor else "given") / task.name)
    if (out / "given").exists():
        _call(python, "-c", _CONVERT, out / "given", out / "tasks")
    return out / "tasks"


def harbor(python: Path, tasks: Path, policy: Path | None, jobs: int) -> dict[str, Trials]:
    """Harbor is slow to start, so it is given several tasks at once."""
    found: dict[str, Trials] = {it.name: {} for it in tasks.iterdir()}
    for agent, name in (("oracle", "solution"), ("nop", "nothing")):
        flags = ["-p", tasks, "-a", agent, "-e", _ENVIRONMENT, "-n", str(jobs), "-q", "-y"]
        flags += ["-o", tasks.parent, "--job-name", agent]
        flags += ["--ek", f"policy={policy}"] if policy else []
        said = _call(python.with_name("harbor"), "run", *flags)
        for trials in found.values():
            trials[name] = {"fault": said}
        for path in (tasks.parent / agent).glob("*/result.json"):
            result = json.loads(path.read_text())
            if result["verifier_result"]:
                output = (path.parent / "verifier/test-stdout.txt").read_text(errors="replace")
                outcome = outcomes.of_rewards(result["verifier_result"]["rewards"], output)
            else:
                outcome = {"fault": result["exception_info"]["exception_message"][-1000:]}
            found[Path(result["config"]["task"]["path"]).name][name] = outcome
    return found


def _call(*argv: str | Path) -> str:
    done = subprocess.run(
        argv, env=os.environ | _OFFLINE, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    return (done.stdout + done.stderr).decode(errors="replace")[-1000:]
