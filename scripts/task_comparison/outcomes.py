"""What one trial came to, in the same form for every side."""

import re
from typing import TypedDict


class Outcome(TypedDict, total=False):
    passed: bool
    # pytest's word for each test, such as PASSED.
    tests: dict[str, str]
    # In place of the others, if the trial gave no verdict.
    fault: str


def tests_in(output: str) -> dict[str, str]:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", output)
    found = re.findall(r"^(PASSED|FAILED|ERROR) \S+?\.py(?:::(\S+))?", plain, re.M)
    return {name: word for word, name in found}


def of_tests(output: str) -> Outcome:
    tests = tests_in(output)
    return {"passed": set(tests.values()) == {"PASSED"}, "tests": tests}


def of_rewards(rewards: dict[str, float] | float | None, output: str) -> Outcome:
    if rewards is None:
        return {"fault": "the tests wrote no reward"}
    values = rewards.values() if isinstance(rewards, dict) else [rewards]
    return {"passed": all(it >= 1 for it in values), "tests": tests_in(output)}
