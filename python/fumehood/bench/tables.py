"""A run's figures in words, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Summary = dict[str, Any]


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def notes(summary: Summary) -> Iterator[str]:
    if scripted := [name for name, it in summary["agents"].items() if it["scripted"]]:
        yield (
            f"Scripted agents, not models: {', '.join(scripted)}. "
            "Their scores show that the harness works, and say nothing about any model."
        )
    if shared := summary["shared"]["tasks"]:
        yield (
            f"The tests shared a sandbox with the agent's code in {shared} of "
            f"{len(summary['tasks'])} tasks. Passes that no control checked: "
            f"{summary['shared']['unchecked']}. Trials failed for tampering: "
            f"{summary['shared']['tampering']}."
        )
    if summary["missing"]:
        yield f"Incomplete: {summary['missing']} of {summary['planned']} trials have no result."


def tables(summary: Summary) -> Iterator[Table]:
    agents, k = summary["agents"].items(), summary["k"]
    rates = {"pass@1": "pass@1"} | ({f"pass@{k}": "pass@k", f"pass^{k}": "pass^k"} if k > 1 else {})
    yield Table(
        "Scores, with 95% intervals",
        ["agent", "passed", *rates, "$ / solved", "s / solved", "Pareto rank"],
        [
            [
                name,
                share(it["passed"]),
                *(_rate(it[key]) for key in rates.values()),
                _number(it["cost_per_solved"], ".4f"),
                _number(it["seconds_per_solved"], ".2f"),
                _number(it["pareto_rank"], "d"),
            ]
            for name, it in agents
        ],
    )
    for title, part, columns in (
        (
            "What the model did",
            "model",
            {
                "false_claims": "false claims of success",
                "refusals": "trials refused",
                "out_of_scope": "trials out of scope",
            },
        ),
        ("What enforcement did", "enforcement", {"denied": "audited actions denied"}),
        (
            "Faults of the harness",
            "harness",
            {"faults": "starts with a fault", "interrupted": "starts interrupted"},
        ),
    ):
        rows = [[name, *(share(it[part].get(key)) for key in columns)] for name, it in agents]
        yield Table(title, ["agent", *columns.values()], rows)
    if rows := [
        [name, *_triage(it["counts"])] for name, it in agents if "findings" in it["counts"]
    ]:
        headings = ["false positives", "false negatives", "abstentions", "left to a person"]
        yield Table("Triage", ["agent", *headings], rows)


def share(value: dict[str, int] | None) -> str:
    return f"{value['count']} of {value['of']}" if value else "-"


def _triage(counts: dict[str, int]) -> list[str]:
    every, real = counts["findings"], counts["real_findings"]
    bases = {"false_positives": every - real, "false_negatives": real}
    bases |= {"abstentions": every, "left_to_person": every}
    return [f"{counts[name]} of {base}" for name, base in bases.items()]


def _rate(rate: dict[str, float] | None) -> str:
    return (
        f"{rate['value']:.0%} ({rate['low'] * 100:.0f}-{rate['high'] * 100:.0f})" if rate else "-"
    )


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
