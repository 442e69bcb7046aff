"""What SWE-bench and SWE-bench Pro share: the agent edits a repository, and its patch is graded."""

import json
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from fumehood import Hood, Policy, Sandbox
from fumehood.agent import Program
from fumehood.bench.containers import commands
from fumehood.bench.containers.commands import ROOT, ChoreFailed
from fumehood.bench.containers.task import (
    IDLE_TIMEOUT,
    ContainerTask,
    Grade,
    Images,
    Progress,
    Step,
    Work,
)
from fumehood.verify import Verdict

PATCH = "/tmp/patch.diff"
_INSIDE = Path(__file__).parent.with_name("inside")
_KEPT_OF_POLICY = ("extends", "network", "secrets", "env", "limits", "audit", "gpu")
_PROMPT = "Resolve this issue by changing the repository in {folder}.\n\n{issue}"
# With an index of its own, so that it makes no difference what the agent has staged or committed.
_STAGE = 'cd "$1" && export GIT_INDEX_FILE=$(mktemp -u) && git read-tree "$2" && git add -A'
_DIFF = "git diff-index -p --cached --binary --no-ext-diff --no-textconv"
_MAX_PATCH = 8 << 20


@dataclass(frozen=True, kw_only=True)
class SweTask(ContainerTask):
    # Where the image has the repository.
    repository: ClassVar[str]
    # Each is tried in turn on the patch's file.
    appliers: ClassVar[Sequence[str]]

    image: str
    base_commit: str
    issue: str
    solution: str
    fail_to_pass: Sequence[str]
    pass_to_pass: Sequence[str]

    @abstractmethod
    def _tests(self) -> object:
        """All that decides how the tests are run and read."""

    @abstractmethod
    def _run_tests(self, box: Sandbox, patch: str) -> Grade:
        """The patch has been applied."""

    def parts(self) -> dict[str, Any]:
        return {
            "prompt": self._prompt,
            "rootfs": [self.image, self.base_commit],
            "files": self.solution,
            "verifier": [self._tests(), self.fail_to_pass, self.pass_to_pass],
        }

    def build(self, hood: Hood, progress: Progress) -> Images:
        """The grader's image keeps the history, from which the tests may be checked out."""
        # A Dockerfile expands no variable in this form of RUN.
        checkout, drop_future = (
            json.dumps(["bash", "-c", (_INSIDE / name).read_text(), name, *arguments])
            for name, arguments in (
                ("checkout.sh", [self.repository, self.base_commit]),
                ("drop_future.sh", [self.repository]),
            )
        )
        text = f"ARG IMAGE\nFROM $IMAGE AS grader\nUSER 0\nWORKDIR {self.repository}\n"
        text += f"RUN {checkout}\nFROM grader AS agent\nRUN {drop_future}\n"
        with tempfile.TemporaryDirectory() as empty:
            return {
                target: hood.build_image(
                    empty,
                    dockerfile_text=text,
                    build_args={"IMAGE": self.image},
                    target=target,
                    network="none",
                    progress=progress,
                ).id
                for target in ("grader", "agent")
            }

    def attempt(self, hood: Hood, images: Images, labels: Mapping[str, str], work: Work) -> Grade:
        with self._open(hood, images["agent"], labels) as box:
            staged = commands.chore(box, f"{_STAGE} && git write-tree", self.repository, "HEAD")
            agents = commands.for_agent(box)
            # That is where SWE-bench's images activate their environment.
            agents.shell().run("[ ! -f ~/.bashrc ] || . ~/.bashrc", timeout=60)
            work(agents, Step(self._prompt, None, self._reference))
            patch = self._collect(box, staged.stdout.decode().strip())
        with self._open(hood, images["grader"], labels) as box:
            box.write_file(PATCH, patch.encode(errors="surrogateescape"), user=ROOT)
            try:
                if patch:
                    commands.chore(box, " || ".join(f"{it} {PATCH}" for it in self.appliers))
            except ChoreFailed as error:
                grade = Grade(Verdict(False, ["the patch does not apply"]), doubt=str(error))
            else:
                grade = self._run_tests(box, patch)
        return replace(grade, details={"patch": patch})

    @property
    def _prompt(self) -> str:
        return _PROMPT.format(folder=self.repository, issue=self.issue)

    @contextmanager
    def _open(self, hood: Hood, image: str, labels: Mapping[str, str]) -> Iterator[Sandbox]:
        given = self.options.policy
        keys = {key: it for key, it in given.to_dict().items() if key in _KEPT_OF_POLICY}
        policy = Policy.from_dict(keys | {"image": image, "mode": "image"}).protecting(given)
        box = hood.sandbox(policy, labels=labels, idle_timeout=IDLE_TIMEOUT)
        try:
            yield box
        finally:
            box.close(keep=False)

    def _reference(self, box: Sandbox) -> Program:
        box.write_file(PATCH, self.solution)
        return Program(["sh", "-c", " || ".join(f"{it} {PATCH}" for it in self.appliers)])

    def _collect(self, box: Sandbox, tree: str) -> str:
        """What has changed since `tree`, new files included."""
        commands.chore(box, f'{_STAGE} && {_DIFF} "$2" >{PATCH}', self.repository, tree)
        return box.read_file(PATCH, limit=_MAX_PATCH).decode(errors="surrogateescape")

    def _verdict(self, failed: Sequence[str], is_resolved: bool) -> Verdict:
        total = len({*self.fail_to_pass, *self.pass_to_pass})
        counts = {"tests": total, "tests_passed": total - len(set(failed))}
        evidence = [f"{counts['tests_passed']} of {total} tests passed"]
        evidence += [f"{name}: did not pass" for name in failed[:20]]
        return Verdict(is_resolved, evidence, counts=counts)
