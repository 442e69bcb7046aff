"""`fumehood bench`."""

import json
import math
import os
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack
from pathlib import Path

import rich.box
import rich.console
import rich.table

import fumehood
from fumehood._base.quoting import escape, one_of, quote
from fumehood.bench import cluster, predictions, run_log, runner
from fumehood.bench.agents import load_agents
from fumehood.bench.comparison import compare
from fumehood.bench.digests import PARTS
from fumehood.bench.scores import summarise
from fumehood.bench.tables import Table, notes, tables
from fumehood.bench.tasks import BUNDLED
from fumehood.bench.trials import Allow, Trial, TrialRecord, run_trial
from fumehood.cli.console import positive, print_json, report_file_errors, say
from fumehood.cli.progress import progress
from fumehood.cli.suite_flags import add_suite_arguments, load_tasks
from fumehood.errors import Error
from fumehood.tools.reports.bench import render


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON in place of tables")
    # argparse cannot have both an optional argument and a subcommand in one place.
    if sys.argv[2:3] == ["compare"]:
        add("action", choices=["compare"], help="compare two runs of the same tasks")
        add(
            "runs", metavar="RUN", type=Path, nargs=2, help="the older run's folder, then the newer"
        )
        add("--max-drop", metavar="POINTS", type=_amount, help="exit with 1 if pass@1 fell by more")
        add("--varying", choices=PARTS, action="append", default=[], help="a part that may differ")
        return
    parser.epilog = "See also `fumehood bench compare --help`."
    add(
        "suite",
        metavar="SUITE",
        type=Path,
        nargs="?",
        default=BUNDLED,
        help="a task, a folder of them, or a SWE-bench data set (default: the bundled suite)",
    )
    add(
        "--agents",
        metavar="FILE",
        type=Path,
        help="the agents, as TOML (default: three scripted agents)",
    )
    add(
        "--agent",
        metavar="NAME",
        action="append",
        default=[],
        help="only this one of the agents; can be repeated",
    )
    add_suite_arguments(parser)
    add("--prices", metavar="FILE", type=Path, help="dollars for a million tokens, by model")
    add("--out", metavar="DIR", type=Path, help="the run's folder; name it again to resume")
    add(
        "--trials",
        metavar="N",
        type=positive,
        default=1,
        help="the trials of each agent on each task (default: 1)",
    )
    add("-k", type=positive, help="the k of pass@k and pass^k (default: the number of trials)")
    add(
        "--jobs",
        metavar="N",
        type=positive,
        default=os.cpu_count(),
        help="the most trials at once (default: the number of CPUs)",
    )
    add(
        "--max-cost",
        metavar="DOLLARS",
        type=_amount,
        help="the most that the run may spend, resumptions included",
    )
    add(
        "--executor",
        choices=["local", "ray"],
        default="local",
        help="where trials run: on this machine (the default), or on a Ray cluster",
    )


@report_file_errors()
def main(flags: Namespace) -> int:
    if "runs" in flags:
        return _compare(flags)
    if (flags.k or 1) > flags.trials:
        raise Error("pass@k needs k trials; raise --trials")
    run = _run(flags, flags.out or Path(time.strftime("fumehood-bench-%Y%m%d-%H%M%S")))
    summary = summarise(run, flags.k)
    (run.folder / "report.json").write_text(json.dumps(summary, indent=1))
    (run.folder / "report.html").write_text(render(summary, run.records), encoding="utf-8")
    if flags.json:
        print_json(summary)
    else:
        _print(*tables(summary))
        print(*map(escape, notes(summary)), sep="\n")
    say(f"the page is {run.folder / 'report.html'}")
    if folder := predictions.write(run):
        say(f"the predictions are in {folder}")
    if summary["missing"]:
        capped = flags.max_cost is not None and run.cost >= flags.max_cost
        cure = "raise --max-cost" if capped else "fix the faults"
        say(f"the run is incomplete; {cure}, and resume with --out {run.folder}")
    return 1 if summary["missing"] else 0


def _run(flags: Namespace, out: Path) -> run_log.RunLog:
    tasks, agents = load_tasks(flags.suite, flags), load_agents(flags.agents, flags.prices)
    for name in set(flags.agent) - agents.keys():
        raise Error(f"there is no agent {quote(name)}; use {one_of(agents)}")
    agents = {name: it for name, it in agents.items() if name in (flags.agent or agents)}
    with ExitStack() as stack:
        hood = stack.enter_context(fumehood.connect())
        manifest = runner.build_manifest(hood, tasks, agents, flags.trials, flags.max_cost)
        run = stack.enter_context(run_log.open_for_writing(out, manifest))
        for left_behind in hood.sandboxes({runner.LABEL: run.manifest["id"]}):
            left_behind.close()
        say(f"{len(run.missing)} of {len(run.planned)} trials to run, in {out}")

        def run_locally(trial: Trial, trace: Path, allow: Allow, left: float) -> TrialRecord:
            is_said = False

            def on_wait(ahead: int) -> None:
                nonlocal is_said
                if not is_said:
                    say(f"the host is full; {trial.task.name} is number {ahead + 1} in its queue")
                is_said = True

            return run_trial(hood, trial, trace, allow, on_wait)

        def show(record: TrialRecord) -> None:
            if record["type"] == "result":
                advance(f"(${run.cost:.2f})")
            elif "fault" in record:
                say(f"{record['agent']} on {record['task']}: {record['fault']}")

        execute: runner.Executor = run_locally
        if flags.executor == "ray":
            execute = stack.enter_context(cluster.executor(hood, manifest["digests"], say))
        advance = stack.enter_context(progress(len(run.results), len(run.planned)))
        runner.run(run, tasks, agents, execute, jobs=flags.jobs or 1, cap=flags.max_cost, show=show)
    return run


def _compare(flags: Namespace) -> int:
    old, new = map(run_log.read, flags.runs)
    found = compare(old, new, flags.varying)
    if flags.json:
        print_json(found)
    else:
        rows = [
            [
                name,
                f"{it['old']:.1%}",
                f"{it['new']:.1%}",
                f"{it['change'] * 100:+.1f} ({it['low'] * 100:+.1f} to {it['high'] * 100:+.1f})",
                *(", ".join(it[side]) or "-" for side in ("worse", "better")),
            ]
            for name, it in found["agents"].items()
        ]
        _print(Table("pass@1", ["agent", "old", "new", "points (95%)", "worse", "better"], rows))
    allowed = math.inf if flags.max_drop is None else flags.max_drop / 100
    if fell := [name for name, it in found["agents"].items() if -it["change"] > allowed + 1e-9]:
        say(
            f"a regression: pass@1 of {', '.join(fell)} fell by more than {flags.max_drop:g} points"
        )
    return 1 if fell else 0


def _print(*shown: Table) -> None:
    width = None if sys.stdout.isatty() else 160
    console = rich.console.Console(markup=False, emoji=False, highlight=False, width=width)
    for title, headings, rows in shown:
        columns = (rich.table.Column(heading, overflow="fold") for heading in headings)
        table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*map(escape, row))
        console.print(title, style="bold")
        console.print(table, "")


def _amount(word: str) -> float:
    try:
        if 0 <= float(word) < math.inf:
            return float(word)
    except ValueError:
        pass
    raise ArgumentTypeError("must be a number, 0 or more, such as 2.5")
