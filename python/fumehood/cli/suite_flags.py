"""The flags that choose tasks, which `bench` and `task check` share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fumehood import Policy
from fumehood.bench import suites
from fumehood.bench.containers.task import Options
from fumehood.cli.console import say


def add_suite_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--task",
        metavar="GLOB",
        action="append",
        default=[],
        help="only the tasks whose names match; can be repeated",
    )
    add(
        "--skip-refused",
        action="store_true",
        help="name the tasks that cannot be run here, and run the others",
    )
    add(
        "--policy",
        metavar="FILE",
        help="what Harbor, Terminal-Bench and SWE-bench tasks may have, as for `compose`",
    )
    add(
        "--no-resource-limits",
        action="store_true",
        help="ignore those tasks' limits on memory, CPUs and disk, for a host without cgroups",
    )


def load_tasks(path: Path, flags: Namespace) -> list[suites.AnyTask]:
    policy = Policy.load(flags.policy) if flags.policy else Policy()
    tasks, refused = suites.load(path, Options(policy, not flags.no_resource_limits), flags.task)
    if not (tasks and flags.skip_refused):
        suites.require_none(refused, "; --skip-refused runs the others" if tasks else "")
    for line in refused:
        say(f"skipping {line}")
    return tasks
