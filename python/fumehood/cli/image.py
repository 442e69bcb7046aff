"""`fumehood image`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import fumehood
from fumehood._base.quoting import escape
from fumehood.cli import image_build, lookup
from fumehood.cli.console import format_time, print_json, report_file_errors


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    image_build.add_arguments(actions.add_parser("build", help="build a Dockerfile"))
    flag = actions.add_parser("list", help="list the stored images").add_argument
    flag("--sizes", action="store_true", help="also show when each was stored, and its size")
    flag("--json", action="store_true", help="print the list as JSON")
    flag = actions.add_parser("inspect", help="print an image's settings as JSON").add_argument
    flag("image", help="as in a policy")
    summary = "unpack an image ahead of need, and ask a registry anew"
    actions.add_parser("pull", help=summary).add_argument("image", help="as in a policy")
    flag = actions.add_parser("tag", help="give an image another name").add_argument
    flag("image", help="as in a policy")
    flag("name", help="NAME or NAME:TAG")
    flag = actions.add_parser("commit", help="save an open sandbox as an image").add_argument
    flag("sandbox", metavar="ID", help="the sandbox's id, or its start")
    flag("name", nargs="?", help="NAME or NAME:TAG")
    flag("--force", action="store_true", help="end the sandbox's processes first")
    flag = actions.add_parser("export", help="write an image as an OCI archive").add_argument
    flag("image", help="as in a policy")
    flag("-o", "--output", metavar="PATH", required=True, help="the file to write")
    flag("--layout", action="store_true", help="write a folder, an OCI layout, instead")
    flag = actions.add_parser("rm", help="remove an image").add_argument
    flag("image", help="as in a policy, or its id")
    summary = "remove the build cache, and the images that have no name"
    flag = actions.add_parser("prune", help=summary).add_argument
    flag("-a", "--all", action="store_true", help="remove every image that no sandbox uses")


def main(flags: Namespace) -> int:
    if flags.action == "build":
        return image_build.main(flags)
    with fumehood.connect() as hood, report_file_errors():
        match flags.action:
            case "list" if flags.json:
                print_json(list(map(asdict, hood.images(sizes=True))))
            case "list":
                for it in hood.images(sizes=flags.sizes):
                    size = f"{(it.size or 0) / 2**20:.1f}M"
                    facts = [format_time(it.created), f"{size:>9}"] if flags.sizes else []
                    print(escape(" ".join([it.id, *facts, *it.references])))
            case "inspect":
                print_json(asdict(hood.inspect_image(flags.image)))
            case "pull":
                print(hood.pull_image(flags.image))
            case "tag":
                hood.tag_image(flags.image, flags.name)
            case "commit":
                box = lookup.by_prefix(flags.sandbox, hood.sandboxes(), "sandbox")
                print(box.save_image(flags.name or (), force=flags.force).id)
            case "export":
                hood.export_image(flags.image, flags.output, layout=flags.layout)
            case "rm":
                hood.remove_image(flags.image)
            case "prune":
                for image_id in hood.prune_images(all=flags.all):
                    print(image_id)
    return 0
