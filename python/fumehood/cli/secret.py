"""`fumehood secret`."""

import getpass
import sys
from argparse import ArgumentParser, Namespace

import fumehood


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help="register the value on standard input")
    add.add_argument("name", metavar="NAME", help="the name by which policies refer to it")
    add.add_argument(
        "--send-to",
        metavar="URL",
        action="append",
        required=True,
        help="a server that may receive it",
    )
    add.add_argument(
        "--header", metavar="NAME", help="a header that may carry it, besides Authorization"
    )
    add.add_argument("--query", metavar="NAME", help="a parameter of the query that may carry it")
    add.add_argument(
        "--path-prefix", metavar="PATH", help="the start of a path that may carry it, as in /bot{}"
    )
    add.add_argument("--placeholder", metavar="TEXT", help="what a sandbox sees in its place")
    actions.add_parser("list", help="list their names, and where each may go")
    remove = actions.add_parser("rm", help="remove a registered secret")
    remove.add_argument("name", metavar="NAME", help="the secret's name")


def main(flags: Namespace) -> int:
    with fumehood.connect() as hood:
        if flags.action == "add":
            if sys.stdin.isatty():
                value = getpass.getpass(f"{flags.name}: ")
            else:
                # A decoding error would quote the value.
                value = sys.stdin.buffer.read(1 << 16).decode(errors="surrogateescape")
            value = value.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
            hood.add_secret(
                flags.name,
                value,
                send_to=flags.send_to,
                header=flags.header,
                query=flags.query,
                path_prefix=flags.path_prefix,
                placeholder=flags.placeholder,
            )
        elif flags.action == "rm":
            hood.remove_secret(flags.name)
        else:
            for name, urls in hood.secrets().items():
                print(name, *urls)
    return 0
