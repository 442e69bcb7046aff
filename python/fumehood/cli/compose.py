"""`fumehood compose`: its flags, which are Docker's where Docker has one."""

from argparse import REMAINDER, ArgumentParser, Namespace
from typing import Any, cast

from fumehood.cli import policy_flags

# The compose file says these, or Docker gives the flag another meaning.
_OTHER_POLICY_FLAGS = ("--workspace", "--exec", "--image", "--overlay", "--timeout", "--env")
_ACCEPTED = "accepted for Docker's sake; it is what happens anyway"


class _SomePolicyFlags:
    """Stands in for a parser and its group, and leaves out the flags that do not apply."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._parser = parser

    def add_argument_group(self, title: str, _: str) -> "_SomePolicyFlags":
        summary = "What the project may have. Without rules, it can reach the public internet."
        self._group = self._parser.add_argument_group(title, summary)
        return self

    def add_argument(self, name: str, **settings: Any) -> None:
        if name in _OTHER_POLICY_FLAGS:
            self._parser.set_defaults(**{name[2:]: settings.get("default")})
        else:
            self._group.add_argument(name, **settings)


def add_arguments(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    summary = "a compose file or a Dockerfile; later ones are merged over earlier ones"
    flag("-f", "--file", metavar="FILE", action="append", default=[], help=summary)
    flag("-p", "--project-name", metavar="NAME", help="the project's name (default: its folder's)")
    flag("--project-directory", metavar="DIR", help="where relative paths start")
    summary = "variables for the files, in place of .env"
    flag("--env-file", metavar="FILE", action="append", default=[], help=summary)
    summary = "also run the services of this profile"
    flag("--profile", metavar="NAME", action="append", default=[], help=summary)
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, (summary, add) in _ACTIONS.items():
        add(actions.add_parser(name, help=summary, description=f"{summary.capitalize()}."))


def main(flags: Namespace) -> int:
    # Imported late, so that a wrong flag is reported without waiting for gRPC to load.
    from fumehood.cli import compose_actions

    status: int = getattr(compose_actions, flags.action.replace("exec", "execute"))(flags)
    return status


def _switch(parser: ArgumentParser, *names: str, help: str) -> None:
    parser.add_argument(*names, action="store_true", help=help)


def _services(parser: ArgumentParser) -> None:
    parser.add_argument("services", metavar="SERVICE", nargs="*", help="only these services")


def _stop_timeout(parser: ArgumentParser) -> None:
    summary = "the time that a service has to stop (default: its stop_grace_period)"
    parser.add_argument(
        "-t", "--timeout", dest="grace", metavar="SECONDS", type=float, help=summary
    )


def _loading(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    summary = "hand a variable to the files, which see no others of yours"
    flag("--env", dest="variables", metavar="K[=V]", action="append", default=[], help=summary)
    summary = "the task's folder, outside which a path needs a grant (default: the project's)"
    flag("--root", metavar="DIR", help=summary)
    summary = "none keeps every service from the outside"
    flag("--network", choices=["default", "none"], default="default", help=summary)
    policy_flags.add_arguments(cast(ArgumentParser, _SomePolicyFlags(parser)))


def _up(parser: ArgumentParser) -> None:
    _services(parser)
    _switch(parser, "-d", "--detach", help="return once the services have started")
    _switch(parser, "--wait", help="as --detach, but wait for the health checks too")
    summary = "give up if that takes longer, builds aside"
    parser.add_argument("--wait-timeout", metavar="SECONDS", type=float, help=summary)
    _switch(parser, "--build", help=_ACCEPTED)
    summary = "always asks the registries again"
    parser.add_argument("--pull", choices=["always", "missing", "policy"], help=summary)
    _switch(parser, "--force-recreate", help="replace services even if nothing has changed")
    _switch(parser, "--remove-orphans", help="close services that the files no longer have")
    _switch(parser, "--no-ports", help="publish none of the services' ports on the host")
    _switch(parser, "--abort-on-container-exit", help="stop all services when one ends")
    summary = "stop all services when this one ends, and exit with its status"
    parser.add_argument("--exit-code-from", metavar="SERVICE", help=summary)
    _switch(parser, "--quiet-pull", "--quiet-build", help="show no progress of builds")
    _stop_timeout(parser)
    _log_style(parser)
    _loading(parser)


def _build(parser: ArgumentParser) -> None:
    _services(parser)
    summary = "a value for ARG"
    parser.add_argument("--build-arg", metavar="K[=V]", action="append", default=[], help=summary)
    _switch(parser, "--no-cache", help="run every step again")
    _switch(parser, "--pull", help="ask the registries again")
    _switch(parser, "-q", "--quiet", help="show no progress")
    _loading(parser)


def _config(parser: ArgumentParser) -> None:
    _switch(parser, "-q", "--quiet", help="print nothing")
    _switch(parser, "--services", help=_ACCEPTED)
    _loading(parser)


def _exec(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    _switch(parser, "-d", "--detach", help="start the command, and return")
    summary = "set or pass a variable"
    flag("-e", "--env", metavar="K[=V]", action="append", default=[], help=summary)
    flag("-u", "--user", metavar="USER[:GROUP]", help="the user to run as")
    flag("-w", "--workdir", metavar="DIR", help="where to start")
    _switch(parser, "-T", "--no-tty", "--no-TTY", help="give it no terminal")
    _switch(parser, "-i", "--interactive", help=_ACCEPTED)
    _switch(parser, "-t", "--tty", help=_ACCEPTED)
    flag("service", metavar="SERVICE", help="where to run it")
    flag("command", nargs=REMAINDER, help="the program and its arguments")


def _log_style(parser: ArgumentParser) -> None:
    _switch(parser, "--no-log-prefix", help="leave out the service's name")
    _switch(parser, "--no-color", help=_ACCEPTED)


def _logs(parser: ArgumentParser) -> None:
    _services(parser)
    _switch(parser, "-f", "--follow", help="go on until the services have ended")
    summary = "begin with the last so many lines of each service"
    parser.add_argument("-n", "--tail", metavar="N", default="all", help=summary)
    _log_style(parser)


def _ps(parser: ArgumentParser) -> None:
    _services(parser)
    _switch(parser, "-a", "--all", help="list those that have ended too")
    _switch(parser, "-q", "--quiet", help="print only the sandboxes' ids")
    summary = "print only the services' names"
    parser.add_argument("--services", dest="names", action="store_true", help=summary)
    summary = "json prints one object a line"
    parser.add_argument("--format", choices=["table", "json"], default="table", help=summary)


def _down(parser: ArgumentParser) -> None:
    _switch(parser, "-v", "--volumes", help="remove the project's named volumes too")
    _switch(parser, "--remove-orphans", help=_ACCEPTED)
    _stop_timeout(parser)


_ACTIONS = {
    "up": ("build and start the services", _up),
    "exec": ("run a command in a service", _exec),
    "logs": ("print what the services have printed", _logs),
    "ps": ("list the services", _ps),
    "down": ("stop the services, and close their sandboxes", _down),
    "build": ("build or pull the services' images", _build),
    "config": ("check the files, and list the services", _config),
}
