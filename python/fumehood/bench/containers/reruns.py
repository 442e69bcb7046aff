"""Controls for tests that run where the agent worked: they run there a second time."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fumehood import Sandbox
from fumehood.agent import Limits
from fumehood.bench.containers.task import Grade, Step, Work
from fumehood.verify.controls import WHOLE_RUN, Control, Controls, Results

# Runs the tests, with these files in place of theirs.
Test = Callable[[Mapping[str, bytes]], Grade]
Judge = Callable[[Test], Grade]
# Opens the task's sandboxes, lets an agent work, and has its last step judged.
Play = Callable[[Work, Judge], Grade]


def attempt(play: Play, work: Work, controls: Controls, has_reference: bool) -> Grade:
    """The real run comes first, so that no side effect of a control can change it."""

    def on_reference(control: Control) -> Results:
        found: list[Results] = []

        def both(test: Test) -> Grade:
            real, changed = test({}), test(control.files)
            found.extend([real.results, changed.results])
            return real

        def alone(test: Test) -> Grade:
            found.append((grade := test(control.files)).results)
            return grade

        # A test may fail merely for being run twice, which would show nothing about its twin.
        play(_solve, both)
        play(_solve, alone)
        if len(found) < 3:
            return Results(frozenset(), frozenset())
        real, second, first = found
        return Results(second.passed, real.passed & second.failed & first.failed)

    def judge(test: Test) -> Grade:
        if not (grade := test({})).has_credit:
            return grade
        reference = on_reference if has_reference else None
        passed = grade.results.passed
        return grade.after(controls.check(passed, lambda it: test(it.files).results, reference))

    return play(work, judge)


def results(tests: Mapping[str, bool], has_passed: bool) -> Results:
    named = {**tests, WHOLE_RUN: has_passed}
    passed = frozenset(name for name, it in named.items() if it)
    return Results(passed, frozenset(named) - passed)


def noting(grade: Grade, lines: list[str]) -> Grade:
    evidence = [*grade.verdict.evidence, *lines]
    return replace(grade, verdict=replace(grade.verdict, evidence=evidence))


def _solve(box: Sandbox, step: Step) -> None:
    step.reference(box).run(box, step.prompt, limits=Limits(steps=None, seconds=step.seconds))
