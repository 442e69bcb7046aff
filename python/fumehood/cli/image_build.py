"""`fumehood image build`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import fumehood
from fumehood.cli import policy_flags
from fumehood.cli.console import exit_on_signals, report_file_errors


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if the Dockerfile is refused or a step fails."
    flag = parser.add_argument

    def repeated(*names: str, metavar: str, help: str) -> None:
        flag(*names, metavar=metavar, action="append", default=[], help=help)

    flag("context", metavar="CONTEXT", help="the folder that COPY and ADD read")
    repeated("-t", "--tag", metavar="NAME", help="a name for the image, as NAME or NAME:TAG")
    flag("-f", "--file", help="the Dockerfile, or - for standard input (default: CONTEXT's)")
    repeated("--build-arg", metavar="K[=V]", help="set an ARG, or take it from the environment")
    flag("--target", metavar="STAGE", help="the stage to build (default: the last)")
    repeated("--label", metavar="K=V", help="add a label to the image")
    repeated(
        "--base", metavar="NAME=IMAGE", help='use IMAGE for the base NAME, which can hold a "*"'
    )
    flag("--network", choices=["default", "none"], default="default", help="none closes it to RUN")
    flag("--no-cache", action="store_true", help="run every step again")
    flag("--pull", action="store_true", help="ask the registry for each base anew")
    flag("--platform", help="refuse to build unless it is this machine's")
    flag("--iidfile", metavar="FILE", help="write the image's id to this file")
    flag("-q", "--quiet", action="store_true", help="print only the image's id")
    summary = "quiet is as --quiet; the others print plain lines"
    flag("--progress", choices=["auto", "plain", "tty", "quiet"], help=summary)
    flag("--rm", "--force-rm", "--load", action="store_true", help="as in Docker; always in effect")
    policy_flags.add_arguments(parser)


def main(flags: Namespace) -> int:
    if flags.workspace or flags.image or flags.overlay:
        raise fumehood.InvalidRequest("a build takes no --workspace, --image or --overlay")
    try:
        text = sys.stdin.buffer.read().decode() if flags.file == "-" else None
    except ValueError as error:
        raise fumehood.InvalidRequest(f"the Dockerfile is not UTF-8 text: {error}") from None
    given = [
        it if "=" in it else f"{it}={os.environ[it]}"
        for it in flags.build_arg
        if "=" in it or it in os.environ
    ]
    is_quiet, policy = flags.quiet or flags.progress == "quiet", policy_flags.policy_of(flags)
    exit_on_signals()
    with fumehood.connect() as hood:
        try:
            image = hood.build_image(
                flags.context,
                tag=flags.tag,
                dockerfile=flags.file if text is None else None,
                dockerfile_text=text,
                build_args=_pairs(given),
                target=flags.target,
                labels=_pairs(flags.label),
                policy=policy,
                network=flags.network,
                bases=_pairs(flags.base),
                platform=flags.platform,
                no_cache=flags.no_cache,
                pull=flags.pull,
                progress=None if is_quiet else lambda line: print(line, file=sys.stderr),
            )
        except fumehood.BuildError as error:
            # Its lines are escaped already.
            print(f"fumehood: {error}", file=sys.stderr)
            return 1
    if flags.iidfile:
        with report_file_errors():
            Path(flags.iidfile).write_text(image.id)
    print(image.id)
    return 0


def _pairs(words: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words)}
