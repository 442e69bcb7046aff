"""What all agents share: the attempts of a run, what they spent, and their outcome."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import IO, Any, Protocol

from fumehood import Error, Event, InvalidRequest, Result, Sandbox
from fumehood.agent import trace as traces
from fumehood.agent.budget import Limits, Price, Spent, Tokens, cost_of, reached_limit
from fumehood.agent.validation import raise_if_interrupted


class Stop(StrEnum):
    """Why an agent's attempt stopped.

    Attributes:
        SUBMITTED: The model called `submit`, or the program exited.
        ENDED: It stopped without a submission.
        REFUSED: The model, or its server's content filter, refused the task.
        STEPS: It reached `Limits.steps`.
        TOKENS: It reached `Limits.tokens`.
        COST: It reached `Limits.cost`.
        SECONDS: It reached `Limits.seconds`, or the program timed out.
        CONTEXT: The conversation no longer fits in the model's context.
        CANCELLED: The caller's `allow` returned false.
        FAULT: The daemon or the model's server failed, which says nothing about the agent.
    """

    SUBMITTED = auto()
    ENDED = auto()
    REFUSED = auto()
    STEPS = auto()
    TOKENS = auto()
    COST = auto()
    SECONDS = auto()
    CONTEXT = auto()
    CANCELLED = auto()
    FAULT = auto()


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How an agent's attempt ended.

    Attributes:
        stop: Why it stopped.
        answer: The agent's own answer, which has not been verified.
        claims_success: Whether the agent says that it succeeded.
        fault: What failed if `stop` is `FAULT`, or else `None`.
        attempts: The number of attempts so far.
        spent: What all of them spent.
        denials: The denials that all of them met.
    """

    stop: Stop
    answer: str = ""
    claims_success: bool = False
    fault: str | None = None
    attempts: int
    spent: Spent
    denials: tuple[Event, ...]


@dataclass
class Run:
    box: Sandbox
    limits: Limits
    price: Price | None
    allow: Callable[[Spent], bool]
    file: IO[str]
    key: str = field(repr=False)
    steps: int = 0
    attempts: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    denials: list[Event] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> Spent:
        cost = None if self.price is None else cost_of(self.tokens, self.price)
        seconds = time.monotonic() - self.began
        return Spent(steps=self.steps, tokens=self.tokens, cost=cost, seconds=seconds)

    @property
    def seconds_left(self) -> float:
        return math.inf if self.limits.seconds is None else self.limits.seconds - self.spent.seconds

    def timeout(self, most: float) -> float:
        return max(min(most, self.seconds_left), 0.001)

    def stop_reason(self) -> Stop | None:
        if name := reached_limit(self.limits, spent := self.spent):
            return Stop(name)
        return None if self.allow(spent) else Stop.CANCELLED

    def record(self, kind: str, **fields: Any) -> None:
        record = {"type": kind, "time": time.time(), "spent": self.spent, **fields}
        traces.write(self.file, record, self.key)

    def note_result(self, result: Result) -> Result:
        self.denials += result.denials
        raise_if_interrupted(result)
        return result

    def outcome(self, stop: Stop, **fields: Any) -> Outcome:
        spent, denials = self.spent, tuple(self.denials)
        return Outcome(stop=stop, attempts=self.attempts, spent=spent, denials=denials, **fields)


class Agent(Protocol):
    """The interface of an agent. `Loop` and `Program` implement it, and so can a class of yours.

    An agent holds no state, so one object can serve many runs at once.
    """

    def describe(self) -> dict[str, Any]:
        """Return all that shapes its behaviour as JSON values, with no address, key or price."""

    def run(
        self,
        box: Sandbox,
        prompt: str,
        *,
        limits: Limits | None = None,
        trace: traces.File | None = None,
        allow: Callable[[Spent], bool] = ...,
        review: Callable[[Outcome], str | None] = ...,
    ) -> Outcome:
        """Let the agent work on a task in a sandbox.

        Args:
            box: The sandbox in which its commands run.
            prompt: The task.
            limits: The most that all attempts together may spend. The default is `Limits()`.
            trace: A file to write the run to, as JSON Lines. It is overwritten, and must lie
                outside the workspace.
            allow: Called with the running total before each step and after each attempt. Returning
                false stops the run.
            review: Called with the outcome of each attempt that had no fault. Text that it returns
                starts another attempt, if the agent stopped by itself and budget is left.

        Returns:
            The outcome of the last attempt. A failure of the daemon or of the model's server during
            an attempt is not raised, but gives `Stop.FAULT`.

        Raises:
            InvalidRequest: The prompt is empty, a limit cannot be counted, the trace cannot be
                written, or the model's key is not set.
            Error: The model's SDK is not installed.
        """


class BaseAgent(Agent):
    """Implements `Agent.run` for `Loop` and `Program`."""

    def run(
        self,
        box: Sandbox,
        prompt: str,
        *,
        limits: Limits | None = None,
        trace: traces.File | None = None,
        allow: Callable[[Spent], bool] = lambda _: True,
        review: Callable[[Outcome], str | None] = lambda _: None,
    ) -> Outcome:
        """Let the agent work on a task in a sandbox.

        Args:
            box: The sandbox in which its commands run.
            prompt: The task.
            limits: The most that all attempts together may spend. The default is `Limits()`.
            trace: A file to write the run to, as JSON Lines. It is overwritten, and must lie
                outside the workspace.
            allow: Called with the running total before each step and after each attempt. Returning
                false stops the run.
            review: Called with the outcome of each attempt that had no fault. Text that it returns
                starts another attempt, if the agent stopped by itself and budget is left.

        Returns:
            The outcome of the last attempt. A failure of the daemon or of the model's server during
            an attempt is not raised, but gives `Stop.FAULT`.

        Raises:
            InvalidRequest: The prompt is empty, a limit cannot be counted, the trace cannot be
                written, or the model's key is not set.
            Error: The model's SDK is not installed.
        """
        if not prompt.strip():
            raise InvalidRequest("the prompt is empty; say what the agent is to do")
        limits = limits or Limits()
        price, key = self._prepare(limits)
        with traces.create(trace, "" if box.mode in ("empty", "image") else box.workspace) as file:
            run = Run(box, limits, price, allow, file, key)
            attempt = self._begin(run)
            about = {"agent": self.describe(), "limits": limits, "sandbox_id": box.id}
            run.record("start", version=traces.VERSION, **about)
            while True:
                run.attempts += 1
                run.record("prompt", text=prompt)
                try:
                    outcome = attempt(prompt)
                except Error as error:
                    outcome = run.outcome(Stop.FAULT, fault=str(error))
                run.record("end", **vars(outcome) | {"denials": [it.id for it in run.denials]})
                goes_on = allow(outcome.spent) and outcome.stop in (Stop.SUBMITTED, Stop.ENDED)
                feedback = None if outcome.stop == Stop.FAULT else review(outcome)
                # The reviewer's time is not the agent's.
                run.began = time.monotonic() - outcome.spent.seconds
                if not (feedback and goes_on) or run.stop_reason():
                    return outcome
                prompt = feedback

    @abstractmethod
    def _prepare(self, limits: Limits) -> tuple[Price | None, str]:
        """Refuses limits that it cannot count. Returns its price, and the key to redact."""

    @abstractmethod
    def _begin(self, run: Run) -> Callable[[str], Outcome]:
        """Gives the function that makes an attempt, from the prompt or from feedback."""
