"""Reads a data set's rows from JSON, JSON Lines or Parquet."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fumehood import Error, InvalidRequest

SUFFIXES = (".json", ".jsonl", ".parquet")


def read(path: Path) -> list[dict[str, Any]]:
    try:
        rows = _parquet(path) if path.suffix == ".parquet" else _json(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} cannot be read as {path.suffix[1:]}: {error}") from None
    if not rows or not all(isinstance(it, dict) and "instance_id" in it for it in rows):
        raise InvalidRequest(f"{path} must hold SWE-bench instances, each with an instance_id")
    return rows


def names_in(row: Mapping[str, Any], key: str) -> list[str]:
    """A column can hold a list, or one as text: in SWE-bench as JSON, and in Pro as Python."""
    value = row.get(key, row.get(key.upper()))
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(value) if isinstance(value, str) else value
    if not (isinstance(value, list) and all(isinstance(it, str) for it in value)):
        raise InvalidRequest(f"{key} must be a list of names")
    return value


def _json(data: bytes) -> list[Any]:
    text = data.decode(json.detect_encoding(data))
    try:
        whole = json.loads(text)
    except ValueError:
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    if isinstance(whole, dict) and "instance_id" not in whole:
        return list(whole.values())
    return whole if isinstance(whole, list) else [whole]


def _parquet(path: Path) -> list[Any]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise Error("pyarrow is missing; pip install 'fumehood[swe-bench]'") from None
    return list(parquet.read_table(path).to_pylist())
