"""From a data set's row to a task."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fumehood import InvalidRequest
from fumehood.bench.containers import swe_bench, swe_bench_pro
from fumehood.bench.containers.rows import names_in
from fumehood.bench.containers.swe_task import SweTask
from fumehood.bench.containers.task import Options


def load(row: Mapping[str, Any], beside: Path, options: Options) -> SweTask:
    for key, form in (
        ("instance_id", r"\w[\w.+-]{0,199}"),
        ("base_commit", "[0-9a-f]{7,64}"),
        ("problem_statement", r"(?s)\s*\S.*"),
    ):
        if not (isinstance(row.get(key), str) and re.fullmatch(form, row[key], re.ASCII)):
            raise InvalidRequest(f"{key} is missing or malformed")
    solution = row["patch"] if isinstance(row.get("patch"), str) else ""
    common = {
        "name": row["instance_id"],
        "folder": None,
        "options": options,
        "has_reference": bool(solution),
        "solution": solution,
        "base_commit": row["base_commit"],
        "fail_to_pass": names_in(row, "fail_to_pass"),
        "pass_to_pass": names_in(row, "pass_to_pass"),
    }
    if not common["fail_to_pass"]:
        raise InvalidRequest("FAIL_TO_PASS is empty, so doing nothing would pass")
    if "selected_test_files_to_run" in row:
        return swe_bench_pro.load(row, common, beside)
    return swe_bench.load(row, common)
