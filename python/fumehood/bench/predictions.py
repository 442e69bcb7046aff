"""Writes a run's patches in the formats that SWE-bench's and Pro's own harnesses read."""

import json
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

from fumehood.bench.run_log import RunLog


def write(run_log: RunLog) -> Path | None:
    """One file for each agent and trial. Returns their folder, if there are any."""
    groups: dict[tuple[str, int, str], dict[str, str]] = defaultdict(dict)
    for (agent, task, trial), result in sorted(run_log.results.items()):
        if (kind := run_log.manifest["tasks"][task]["verifier"]).startswith("swe-bench"):
            groups[agent, trial, kind][task] = result.get("patch", "")
    folder = run_log.folder / "predictions"
    for (agent, trial, kind), patches in groups.items():
        folder.mkdir(exist_ok=True)
        name = f"{quote(agent, safe='')}-{trial}"
        rows = [
            {"instance_id": task, "model_name_or_path": agent, "model_patch": patch}
            for task, patch in patches.items()
        ]
        if kind == "swe-bench":
            (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in rows))
        else:
            rows = [it | {"patch": it["model_patch"], "prefix": name} for it in rows]
            (folder / f"{name}.json").write_text(json.dumps(rows, indent=1))
    return folder if groups else None
