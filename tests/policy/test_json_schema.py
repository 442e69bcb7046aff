"""The JSON Schema, beside the validator."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from fumehood.policy.json_schema import json_schema
from fumehood.policy.schema import POLICY
from fumehood.policy.validate import Invalid, nest, validate
from support.common import cli

DOCS = Path(__file__).parents[2] / "docs"
EDITOR = Draft7Validator(json_schema())

SCALARS = [True, -1, 0, 1, 1.5, 1 << 21, 1 << 60, "", " ", "a b", "2G", "10m", "A", "node", "off"]
SCALARS += ["overlay", "a.toml", "oci:./a", "https://a.test", "192.0.2.1", "!"]
TABLES = [{"path": "a", "optional": True}, {"optional": True}, {"path": "a", "other": 1}]
TABLES += [{}, {"from_env": "A", "send_to": ["https://a.test"], "header": "X-Key"}]
TABLES += [{"source": "a", "target": "/a"}, {"source": "a", "target": "a"}, {"source": "a"}]
VALUES = [it for one in SCALARS + TABLES for it in (one, [one], {"A": one}, {"=": one})]
# Faults that lie in a value's own grammar, or between values.
BEYOND_A_SCHEMA = (
    "is not a (size|time|rule|name or|list of GPUs)|must lie between|too few|whole number of bytes|"
    "expected (a URL|HOST|a quoted name|the address)|needs a pattern|^.image"
)


def test_the_published_file_is_current():
    Draft7Validator.check_schema(json_schema())
    published = json.loads((DOCS / "policy.schema.json").read_text())
    assert published == json.loads(cli("policy", "schema").stdout), "see CONTRIBUTING.md"


@pytest.mark.parametrize("name", [*POLICY, "unknown", "files.unknown"])
def test_it_agrees_with_the_validator(name):
    verdicts = set()
    for value in VALUES:
        keys = nest({name: value})
        try:
            validate(keys)
        except Invalid as fault:
            assert not EDITOR.is_valid(keys) or re.search(BEYOND_A_SCHEMA, str(fault)), keys
            verdicts.add(False)
        else:
            assert EDITOR.is_valid(keys), keys
            verdicts.add(True)
    assert verdicts == {False, name in POLICY}


@pytest.mark.parametrize("page", ["reference/policy.md", "guides/network.md", "guides/presets.md"])
def test_it_admits_the_manuals_examples(page):
    keys = tomllib.loads(re.search(r"```toml\n(.*?)```", (DOCS / page).read_text(), re.S)[1])
    assert validate(keys) and EDITOR.is_valid(keys)
