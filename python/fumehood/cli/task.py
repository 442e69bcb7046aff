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
    with fumehood.connect() as hood:
        for it in check(hood, tasks, flags.jobs or 1):
            tried[it.agent] += 1
            passed[it.agent] += it.record.get("passed", False)
            unsound += not it.sound
            if flags.json:
                print_json({"task": it.task, "agent": it.agent, "sound": it.sound, **it.record})
            elif "fault" in it.record:
                print(escape(f"{it.task}: {it.agent} met a fault: {it.record['fault']}"))
            elif not it.sound:
                verb = "passed, and must fail" if it.record["passed"] else "failed, and must pass"
                print(escape(f"{it.task}: {it.agent} {verb}: {'; '.join(it.record['evidence'])}"))
    for name, count in () if flags.json else tried.items():
        print(f"{name:<16}{passed[name]} of {count} passed")
    say(f"{unsound} of {tried.total()} checks went wrong, in {time.monotonic() - began:.1f} s")
    return 1 if unsound else 0
