"""The job that reads an image. It runs confined, since every byte that it parses is hostile.

inspect KIND PATH TAG SCRATCH           prints the id and the settings, as JSON
unpack  KIND PATH TAG SCRATCH ROOT ID   verifies the layers, and flattens them into ROOT
"""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager

from fumehood._base.tar import Readable
from fumehood.confined.images.layers import LayerExtractor
from fumehood.confined.images.manifests import Blob, Contents, find
from fumehood.confined.images.sources import GZIP, MAX_BYTES, Hashed, Source
from fumehood.errors import PolicyError

# A frame of data, or a skippable one.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")


def main(arguments: list[str]) -> int:
    action, kind, path, tag, scratch, *rest = arguments
    os.umask(0o022)
    try:
        source = Source(path, scratch)
        contents = find(source, kind, tag)
        if action == "inspect":
            print(json.dumps(_summary(contents)))
        else:
            _unpack(source, contents, scratch, *rest)
    except (PolicyError, OSError) as error:
        print(str(error)[:2000], file=sys.stderr)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # JSON of the wrong shape fails in any of these ways.
        cause = f"{type(error).__name__}: {error}"[:2000]
        print(f"it is malformed ({cause}); build or save it again", file=sys.stderr)
    except (EOFError, zlib.error) as error:
        print(f"it is damaged ({error}); fetch or save it again", file=sys.stderr)
    else:
        return 0
    return 1


def _summary(contents: Contents) -> dict[str, object]:
    variables = contents.settings.get("Env") or []
    cwd, user = (contents.settings.get(key) or "" for key in ("WorkingDir", "User"))
    if any(b"\0" in text.encode() for text in (*variables, cwd, user)):
        raise ValueError("a setting holds a NUL")
    env = dict(text.split("=", 1) for text in variables if text.find("=") > 0)
    cwd = os.path.join("/", cwd)
    return {"id": contents.id, "env": env, "cwd": cwd, "user": user, "config": contents.settings}


def _unpack(source: Source, contents: Contents, scratch: str, root: str, identity: str) -> None:
    if contents.id != identity:
        raise PolicyError("it changed while it was read; try again")
    with closing(LayerExtractor(root, MAX_BYTES)) as tree:
        for blob, diff_id in contents.layers:
            with _uncompressed(source, blob, scratch) as stream:
                layer = Hashed(stream)
                tree.apply(layer)
                layer.expect(diff_id, f"the tar in {blob.name}")
        tree.finish()


@contextmanager
def _uncompressed(source: Source, blob: Blob, scratch: str) -> Iterator[Readable]:
    """Detects compression by the first bytes, since media types are often absent or wrong."""
    with source.open(blob.name) as file:
        magic = file.read(4)
        if blob.digest:
            file.expect(blob.digest, blob.name)
    with source.open(blob.name) as file:
        if magic.startswith(GZIP):
            yield gzip.GzipFile(fileobj=file, mode="rb")  # type: ignore[call-overload]
        elif _ZSTD.fullmatch(magic):
            yield from _through_zstd(file, scratch)
        else:
            yield file


def _through_zstd(file: Hashed, scratch: str) -> Iterator[Readable]:
    if not (program := shutil.which("zstd", path=os.environ.get("PATH", os.defpath))):
        raise PolicyError("a layer is compressed with zstd; install the zstd program")
    with tempfile.TemporaryFile(dir=scratch) as packed:
        file.copy(packed)
        packed.seek(0)
        with subprocess.Popen([program, "-dcq"], stdin=packed, stdout=subprocess.PIPE) as zstd:
            assert zstd.stdout
            yield zstd.stdout
