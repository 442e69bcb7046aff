"""The job that works on layers. It runs confined, since their names and content are hostile.

Its one argument is the action. It reads that action's keywords as JSON, and prints its result.
"""

import json
import os
import sys
from typing import Any


def main(arguments: list[str]) -> int:
    os.umask(0o022)
    try:
        print(json.dumps(_act(arguments[0], json.load(sys.stdin))))
    except OSError as error:
        name = f"{error.filename}: " if error.filename else ""
        print(f"{name}{error.strerror or error}"[-900:], file=sys.stderr)
    except Exception as error:
        # Each decompressor has errors of its own.
        print(str(error)[:900] or type(error).__name__, file=sys.stderr)
    else:
        return 0
    return 1


def _act(action: str, keys: dict[str, Any]) -> object:
    from fumehood.confined.build import copying, run_layers, writer

    match action:
        case "copy":
            layer = writer.LayerWriter(f"{keys['layer']}/files", keys["lower"])
            copying.copy(layer, keys["order"])
            layer.finish()
        case "mount":
            return run_layers.mount(**keys)
        case "clean":
            for each in keys["layers"]:
                run_layers.clean(**each)
        case "measure":
            return list(map(_size, keys["folders"]))
        case "export":
            from fumehood.confined.build.export import export

            export(**keys)
    return None


def _size(top: str) -> int:
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
    return sum({it.st_ino: it.st_size for it in map(os.lstat, paths)}.values())
