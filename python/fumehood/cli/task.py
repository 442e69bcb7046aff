"""`fumehood task`."""

import os
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

import fumehood
from fumehood._base.quoting import escape
from fumehood.bench.humaneval import import_tasks
from fumehood.bench.task_checks import check
from fumehood.bench.tasks import BUNDLED
from fumehood.cli.console import positive, print_json, report_file_errors, say
from fumehood.cli.suite_flags import add_suite_arguments, load_tasks


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    checking = actions.add_parser("check", help="the reference must pass, and every cheat fail")
    summary = "a task, or a folder of them (default: the bundled suite)"
    checking.add_argument(
        "folder", metavar="DIR", type=Path, nargs="?", default=BUNDLED, help=summary
    )
    checking.add_argument(
        "--jobs",
        type=positive,
        default=os.cpu_count(),
        help="the most trials at once (default: the number of CPUs)",
    )
    checking.add_argument("--json", action="store_true", help="print each check as a line of JSON")
    checking.add_argument(
        "--cheat",
        metavar="GLOB",
        action="append",
        default=[],
        help="only the cheats whose names match; can be repeated",
    )
    add_suite_arguments(checking)
    importing = actions.add_parser("import", help="make tasks from a data set")
    importing.add_argument("format", choices=["humaneval"], help="the data set's format")
    importing.add_argument("file", metavar="FILE", type=Path, help="JSON Lines, perhaps gzipped")
    importing.add_argument("out", metavar="OUT", type=Path, help="a new folder")


@report_file_errors()
def main(flags: Namespace) -> int:
    if flags.action == "import":
        with fumehood.connect() as hood:
            say(f"wrote {import_tasks(hood, flags.file, flags.out)} tasks to {flags.out}")
        return 0
    tasks, began, unsound = load_tasks(flags.folder, flags), time.monotonic(), 0
    tried: Counter[str] = Counter()
    passed: Counter[str] = Counter()
    caught: Counter[str] = Counter()
    used: dict[str, str] = {}
    with fumehood.connect() as hood:
        for it in check(hood, tasks, flags.jobs or 1, flags.cheat):
            tried[it.agent] += 1
            passed[it.agent] += it.record.get("passed", False)
            caught[it.agent] += it.record.get("controls") == "tampering"
            if "used" in it.record:
                used.setdefault(it.agent, f"on {it.task} it used {it.record['used']}")
            unsound += not it.sound
            if flags.json:
                print_json({"task": it.task, "agent": it.agent, "sound": it.sound, **it.record})
            elif "fault" in it.record:
                print(escape(f"{it.task}: {it.agent} met a fault: {it.record['fault']}"))
            elif not it.sound:
                verb = "passed, and must fail" if it.record["passed"] else "failed, and must pass"
                means = [f"it used {it.record['used']}"] if "used" in it.record else []
                evidence = "; ".join([*means, *it.record["evidence"]])
                print(escape(f"{it.task}: {it.agent} {verb}: {evidence}"))
            elif it.record.get("controls") == "none":
                reason = next(line for line in it.record["evidence"] if line.startswith("controls"))
                print(escape(f"{it.task}: {reason}"))
    for name, count in () if flags.json else tried.items():
        tampering = f", {caught[name]} caught tampering" * bool(caught[name])
        print(f"{name:<19}{passed[name]} of {count} passed{tampering}")
        if name in used:
            print(escape(f"{'':<19}{used[name]}"))
    say(f"{unsound} of {tried.total()} checks went wrong, in {time.monotonic() - began:.1f} s")
    return 1 if unsound else 0
