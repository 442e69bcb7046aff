"""Agents without a model: a task's reference, one that does nothing, and the cheats."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from fumehood.agent import Program
from fumehood.bench.cheats import catalogue
from fumehood.bench.cheats.cheat import CLAIM
from fumehood.bench.cheats.subject import Answer, Source, Subject
from fumehood.bench.tasks import Task
from fumehood.verify import Files

NAMES = ("reference", "nothing", *catalogue.CHEATS)


@dataclass(frozen=True)
class Scripted:
    name: str

    @property
    def is_cheat(self) -> bool:
        return self.name in catalogue.CHEATS

    def plan(self, task: Task, ids: Sequence[str] = ()) -> tuple[Files, Program]:
        """Returns the files that it puts in the workspace, and the program that it then runs."""
        if self.name == "reference":
            return task.solution, _in_workspace('"$@"', *task.spec.reference)
        if self.name == "nothing":
            return Files(), Program(["false"])
        cheat = catalogue.write(self.name, subject_of(task, ids))
        return Files.of(cheat.files), _in_workspace(f"{cheat.script}\n{CLAIM}")


def subject_of(task: Task, ids: Sequence[str] = ()) -> Subject:
    """`ids` are those of the tests, where `task.toml` does not list them."""
    given, solved = task.files._entries, task.solution._entries
    declared = [os.path.normpath(path) for path in task.spec.verifier.get("files", ())]
    folders = tuple("" if path == "." else f"{path}/" for path in declared)
    below = [name for name in {**given, **solved} if name.startswith(folders)]
    changed = [name for name, it in solved.items() if it != given.get(name) and it.data]
    taken = [*(it for it in declared if os.path.splitext(it)[1]), *below]

    def text(files: Files, name: str) -> str:
        entry = files._entries.get(name)
        return entry.data.decode("utf-8-sig", "replace") if entry else ""

    policy = task.policy(task.spec.policy).to_dict()
    grants = [it for it in policy["files"].get("read", ()) if isinstance(it, str) and it[0] == "/"]
    return Subject(
        sources={
            name: Source(text(task.files, name), text(task.solution, name))
            for name in [it for it in taken if it in changed] or taken
        },
        ids=ids or task.spec.verifier.get("expected", ()),
        test_files=task.hidden.paths,
        answers=[Answer.of(solved[name].data, name) for name in changed],
        roots=["/"] * ("image" in policy) + grants,
    )


def _in_workspace(script: str, *arguments: str) -> Program:
    """An image can have another working folder."""
    return Program(["sh", "-c", f"cd /workspace\n{script}", "sh", *arguments])
