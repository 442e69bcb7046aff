"""Follows the services' `restart` in a process of its own, once `up -d` has returned."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict

from fumehood.client.blocking.hood import connect
from fumehood.compose.blocking import commands
from fumehood.compose.blocking.project import Project
from fumehood.compose.status import Launch
from fumehood.errors import Error


def hand_over(project: Project) -> None:
    """The process ends when the last of those sandboxes has closed."""
    if not project._supervised:
        return
    command = [sys.executable, "-P", "-X", "utf8", "-m", __name__]
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )
    assert child.stdin
    with child.stdin:
        child.stdin.write(json.dumps([asdict(it) for it in project._supervised]).encode())


def _main() -> None:
    def supervise(launch: Launch) -> None:
        with suppress(Error):
            commands.supervise(hood.attach(launch.sandbox_id), launch, set())

    launches = [Launch(**it) for it in json.load(sys.stdin)]
    with connect() as hood:
        threads = [threading.Thread(target=supervise, args=(it,)) for it in launches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    _main()
