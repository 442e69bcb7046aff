"""`fumehood grant`."""

import os
from argparse import ArgumentParser, Namespace

import fumehood
from fumehood.cli import lookup
from fumehood.errors import Error


def add_arguments(parser: ArgumentParser) -> None:
    flag = parser.add_argument
    flag("id", metavar="ID", help="an open sandbox; its first digits are enough")
    for name, unit, summary in (
        ("read", "PATH", "let a file or folder be read"),
        ("write", "PATH", "let a file or folder be read and changed"),
        ("net", "RULE", "let a server be reached"),
    ):
        flag(f"--{name}", metavar=unit, action="append", default=[], help=summary)
    flag("--ttl", metavar="TIME", help="end the grant after this long")
    flag("--revoke", metavar="GRANT", help="end the grant with this id instead")


def main(flags: Namespace) -> int:
    if flags.revoke and (flags.read or flags.write or flags.net or flags.ttl):
        raise Error("--revoke takes no other flag")
    with fumehood.connect() as hood:
        box = lookup.by_prefix(flags.id, hood.sandboxes(), "open sandbox")
        if flags.revoke:
            box.revoke(flags.revoke)
            return 0
        read, write = (
            [os.path.join(os.getcwd(), os.path.expanduser(it)) for it in paths]
            for paths in (flags.read, flags.write)
        )
        print(box.grant(read=read, write=write, net=flags.net, ttl=flags.ttl).id)
    return 0
