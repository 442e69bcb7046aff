"""One task's result, which is kept part by part so that a run can resume."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fumehood
from task_comparison.tasks import CannotCompare

PARTS = ("control", "trees", "bench", "harbor")


class Result:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._path = folder, folder / "result.json"
        self.parts = json.loads(self._path.read_text()) if self._path.exists() else {}

    def fill(self, part: str, compute: Callable[[], Any]) -> None:
        if part in self.parts:
            return
        try:
            self.parts[part] = compute()
        except (CannotCompare, fumehood.Error) as error:
            self.parts[part] = {"error": str(error)}
        (draft := self._path.with_suffix(".new")).write_text(json.dumps(self.parts, indent=1))
        draft.rename(self._path)

    def differences(self) -> Iterator[str]:
        errors = {name: it["error"] for name, it in self.parts.items() if "error" in it}
        yield from (f"{name}: {error}" for name, error in errors.items())
        parts = {name: it for name, it in self.parts.items() if name not in errors}
        for service, tree in parts.get("trees", {}).items():
            if paths := list(tree["different"]):
                yield f"the tree of {service}: {len(paths)} paths, such as {', '.join(paths[:5])}"
        for side in ("bench", "harbor"):
            control = parts.get("converted" if side == "harbor" else "") or parts.get("control")
            for agent, outcome in parts.get(side, {}).items():
                if control and outcome != control[agent]:
                    yield f"{side}, {agent}: {outcome}; the control: {control[agent]}"

    def passed(self, part: str, agent: str) -> bool:
        return bool(self.parts.get(part, {}).get(agent, {}).get("passed"))
