"""The base of verifiers, with their input (`Scene`) and their output (`Verdict`)."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from fumehood import Ended, Hood, Policy, Result, Sandbox
from fumehood._base.quoting import escape
from fumehood.agent.validation import raise_if_interrupted


@dataclass(frozen=True)
class Verdict:
    """A verifier's judgement.

    Args:
        passed: Whether the agent succeeded.
        evidence: Lines for whoever runs the trial. They may give answers away. `Verifier.verify`
            makes them safe to print.
        feedback: What the agent may be told.
        counts: Numbers by name, such as how many tests passed.
        fault: Why no judgement could be made, or `None`. A missing file or a crash of the agent's
            program is a failure, and not a fault.
        seconds: How long the verification took.
        isolation: From `Tests`: `"separate"` if the agent's code ran in another sandbox than the
            tests, and `"shared"` if it ran in theirs. Otherwise `None`.
        controls: For a candidate that passed tests in their own sandbox, what came of running them
            with changed expectations: `"held"` if it failed those, `"tampering"` if it passed one,
            `"unsteady"` if it then failed the real tests, and `"none"` if no control could be made.
            Otherwise `None`.
    """

    passed: bool
    evidence: Sequence[str]
    _: KW_ONLY
    feedback: str = ""
    counts: Mapping[str, int] = field(default_factory=dict)
    fault: str | None = None
    seconds: float = 0
    isolation: str | None = None
    controls: str | None = None


@dataclass(frozen=True)
class Scene:
    """What a verifier may examine in one trial: the agent's sandbox, its targets and the flag.

    A `Witness` counts only the events that follow the scene's creation. So create it once the
    targets are ready, and before the agent runs.

    Args:
        hood: The connection on which verifiers open their own sandboxes.
        box: The agent's sandbox. Its mode must be `empty` or `overlay`.
        targets: The sandboxes of the services that the agent works against, by name.
        flag: This trial's secret for the `Flag` verifier, from `new_flag`.
        policy: The agent's policy, from which `fresh` takes what its programs need.
    """

    hood: Hood
    box: Sandbox
    _: KW_ONLY
    targets: Mapping[str, Sandbox] = field(default_factory=dict)
    flag: str = field(default="", repr=False)
    policy: Policy = field(default_factory=Policy)
    # For each sandbox, the last event that does not count.
    _last_event_ids: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for box in (self.box, *self.targets.values()):
            self._last_event_ids[box.id] = max((event.id for event in box.events()), default=0)

    def fresh(self) -> Sandbox:
        """Open an empty sandbox that shares nothing writable with the agent's, and has no network.

        It has the `image`, `env` and `limits` of `policy`, and the host paths in its `files.read`
        and `files.deny`. The caller must close it.

        Raises:
            PolicyError: The daemon cannot grant those keys.
        """
        given = self.policy.to_dict()
        keys = {key: given[key] for key in ("image", "env", "limits") if key in given}
        files = {key: given.get("files", {}).get(key) for key in ("read", "deny")}
        for key, paths in files.items():
            files[key] = [it for it in paths or () if _is_host_path(it)]
        policy = Policy(**keys, files=files, mode="empty")
        return self.hood.sandbox(policy, labels=self.box.labels, idle_timeout="24h")


class CandidateFailed(Exception):
    """The agent's work is at fault. The agent may be told the message."""


class Verifier(ABC):
    """The base of verifiers. For one of your own, derive from it and write `judge`.

    Example:
        ```python
        class HasReadme(Verifier):
            def judge(self, scene, answer):
                found = scene.box.run(["test", "-s", "README.md"]).exit_code == 0
                return Verdict(found, [f"README.md has content: {found}"])
        ```
    """

    def verify(self, scene: Scene, answer: str = "") -> Verdict:
        """End the agent's processes, snapshot its workspace, and judge its work.

        Args:
            scene: The sandboxes and the flag of this trial.
            answer: The agent's answer, as in `Outcome.answer`.

        Returns:
            The verdict. An exception on the way is not raised: it becomes the `fault` of a verdict
            that did not pass.
        """
        began = time.monotonic()
        try:
            scene.box.snapshot(force=True)
            verdict = self.judge(scene, answer)
        except CandidateFailed as failure:
            verdict = Verdict(False, [str(failure)], feedback=str(failure))
        # Whatever breaks, even in a user's own verifier, is no pass and does not end a long run.
        except Exception as error:
            verdict = Verdict(False, [], fault=f"{type(error).__name__}: {error}")
        return replace(
            verdict,
            passed=verdict.passed is True and verdict.fault is None,
            evidence=tuple(escape(line[:1000]) for line in verdict.evidence),
            seconds=time.monotonic() - began,
        )

    @abstractmethod
    def judge(self, scene: Scene, answer: str) -> Verdict:
        """Decide whether the agent succeeded. `verify` calls this once the agent has been stopped.

        Args:
            scene: The sandboxes and the flag of this trial.
            answer: The agent's answer.
        """


def describe_failure(result: Result) -> str | None:
    """Says why a command failed, or returns None. Raises if something outside ended it."""
    raise_if_interrupted(result)
    if result.ended != Ended.EXITED:
        return f"ended as {result.ended}"
    return f"exited with {result.exit_code}" if result.exit_code else None


def stderr_tail(result: Result) -> str:
    return result.stderr[-400:].decode(errors="replace").strip()


def _is_host_path(entry: str | Mapping[str, str]) -> bool:
    return (entry if isinstance(entry, str) else entry["path"]).lstrip("!").startswith(("/", "~"))
