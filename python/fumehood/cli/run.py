"""`fumehood run`."""

from argparse import ArgumentParser, Namespace
from functools import partial

from fumehood.cli import command_flags, policy_flags
from fumehood.errors import InvalidRequest
from fumehood.hostenv.flags import overlay_keys


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] [-- COMMAND [ARGUMENT...]]"
    policy_flags.add_arguments(parser)
    summary = "run the image's ENTRYPOINT with the command as its arguments, as without a command"
    parser.add_argument("--entrypoint", action="store_true", help=summary)
    command_flags.add_arguments(parser)


def main(flags: Namespace) -> int:
    keys = (policy := policy_flags.policy_of(flags)).to_dict()
    has_command = flags.command not in ([], ["--"])
    if flags.entrypoint and "image" not in keys:
        raise InvalidRequest("--entrypoint needs an image")
    argv = command_flags.argv_of(flags) if has_command or "image" not in keys else []
    if (as_docker := flags.entrypoint or not argv) and not keys.keys() & {"workspace", "mode"}:
        policy = overlay_keys(policy, {"mode": "image"})

    # Imported late, so that a wrong flag is reported without waiting for gRPC to load.
    from fumehood import connect
    from fumehood.cli import hints, results, review
    from fumehood.cli.relay import relay

    is_overlay = keys.get("mode") == "overlay"
    with connect() as hood:
        if as_docker:
            argv = hood.inspect_image(keys["image"]).config.argv(argv or None)
        run = partial(hood.run_stream, argv, policy, cwd=flags.cwd, user=flags.user)
        result = relay(partial(run, keep=is_overlay or None), keep_output=flags.json)
        results.show(result, as_json=flags.json)
        hints.repository_above(result, argv, policy)
        hints.lock_file_above(result, policy)
        if is_overlay:
            review.review(hood.overlay(result.sandbox_id), may_ask=not flags.json)
    return result.exit_code
