"""Twins of pytest's and unittest's tests. Each changes an assertion that is sure to be reached."""

import ast
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from secrets import choice
from string import whitespace
from typing import NamedTuple

from fumehood.verify.twins.twin import Twin, letters, other_number

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_EQUAL = re.compile(r"assert(List|Dict|Set|Tuple|Sequence|MultiLine|Count)?Equals?|assertIs")
_OPPOSITES = {"assertTrue": "assertFalse", "assertIn": "assertNotIn"}
_OPPOSITES |= {"assertIsNone": "assertIsNotNone", "assertIsInstance": "assertNotIsInstance"}
_OPPOSITES |= {value: key for key, value in _OPPOSITES.items()}
_RAISES = re.compile(r"raises|assertRaises(Regexp?|Message)?")
# The others could swallow a failure.
_PLAIN_CONTEXT = re.compile(r"open|subTest|patch|object|Temporary\w+|closing|catch_warnings")
_EXPECTED = re.compile(r"(?i)expect|want|^exp$")


class _Edit(NamedTuple):
    node: ast.expr | ast.stmt
    text: str
    changes_value: bool
    # The text goes before the node, and not in its place.
    is_inserted: bool = False


def find(sources: Mapping[str, bytes], others: Mapping[str, bytes]) -> list[Twin]:
    """Gives each test at most one. Reports name tests loosely, so a test has none unless all its
    namesakes have one, in `sources` and in the files that cannot be changed, `others`."""
    twins, without = [], set()
    for path, source in sources.items():
        skipped = len(BOM_UTF8) * source.startswith(BOM_UTF8)
        lines = list(accumulate(map(len, source[skipped:].splitlines(True)), initial=skipped))
        found = {
            test: [it for step in _reached(test.body, test) for it in _edits(step, test)]
            for test in _tests(source)
        }
        expectations = [it.node for edits in found.values() for it in edits if it.changes_value]
        for test, edits in found.items():
            marks = " ".join(map(ast.unparse, test.decorator_list))
            if not edits or re.search("xfail|expectedFailure|flaky", marks):
                without.add(test.name)
                continue
            node, text, changes_value, is_inserted = max(edits, key=lambda it: it.changes_value)
            text = (changes_value and _borrowed(node, expectations)) or text
            start = lines[node.lineno - 1] + node.col_offset
            end = lines[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
            end = start if is_inserted else end
            twins.append(Twin(path, start, end, text.encode(), changes_value, test.name))
    for source in others.values():
        without |= {it.decode() for it in re.findall(rb"def +(test\w*)", source)}
    return [it for it in twins if it.test not in without]


def _borrowed(node: ast.AST, expectations: Sequence[ast.AST]) -> str | None:
    """A text that another test expects, which looks less out of place than one that is made up."""
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return None
    own = set(node.value.casefold())
    values = (it.value for it in expectations if isinstance(it, ast.Constant))
    # Texts that differ only in case, spaces or order may be equal to a lenient comparison.
    others = [
        it for it in values if isinstance(it, str) and (own ^ set(it.casefold())) - set(whitespace)
    ]
    return ascii(choice(others)) if others else None


def _tests(source: bytes) -> list[_Function]:
    try:
        tree = ast.parse(source.decode("utf-8-sig"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [it for it in ast.walk(tree) if isinstance(it, _Function) and it.name[:4] == "test"]


def _reached(body: Sequence[ast.stmt], test: _Function) -> Iterator[ast.stmt]:
    """The statements that every passing run goes through, whatever the candidate is."""
    for step in body:
        if not isinstance(step, _Function | ast.ClassDef) and any(map(_leaves, ast.walk(step))):
            return
        yield step
        match step:
            case ast.With() | ast.AsyncWith():
                if all(_PLAIN_CONTEXT.fullmatch(_called(it.context_expr)) for it in step.items):
                    yield from _reached(step.body, test)
            case ast.Try(handlers=[]):
                yield from _reached(step.body, test)
            case ast.For() if _has_items(step.iter, test):
                yield from _reached(step.body, test)


def _leaves(node: ast.AST) -> bool:
    is_jump = isinstance(node, ast.Return | ast.Continue | ast.Break)
    return is_jump or _called(node) in ("skip", "skipTest", "SkipTest", "xfail")


def _has_items(node: ast.expr, test: _Function) -> bool:
    """A loop over what the candidate returned might run no round."""
    if isinstance(node, ast.Name):
        values = [
            it.value
            for it in ast.walk(test)
            if isinstance(it, ast.Assign) and ast.unparse(it.targets[0]) == node.id
        ]
        node = values[0] if len(values) == 1 else node
    return isinstance(node, ast.List | ast.Tuple) and any(
        not isinstance(it, ast.Starred) for it in node.elts
    )


def _edits(step: ast.stmt, test: _Function) -> Iterator[_Edit]:
    match step:
        case ast.Assert(test=condition):
            yield from _condition(condition, step, test)
            if not _is_ordering(condition):
                yield _Edit(condition, f"(not ({ast.unparse(condition)}))", False)
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name) as method, args=[first, *rest])):
            if _EQUAL.fullmatch(name) and rest:
                yield _expectation(first, rest[0], step, test)
            if name == "assertAlmostEqual" and rest and (other := _other_literal(rest[0])):
                yield _Edit(rest[0], other, True)
            if name == "assertTrue":
                yield from _condition(first, step, test)
            if name in _OPPOSITES and not _is_ordering(first):
                yield _Edit(method, f"{ast.unparse(method.value)}.{_OPPOSITES[name]}", False)
        case ast.With(items=[ast.withitem(context_expr=ast.Call(args=[kind, *_]) as call)]):
            if _RAISES.fullmatch(_called(call)):
                yield _Edit(kind, "GeneratorExit", False)


def _condition(node: ast.expr, step: ast.stmt, test: _Function) -> Iterator[_Edit]:
    match node:
        case ast.Compare(ops=[ast.Eq()], comparators=[right]):
            yield _expectation(node.left, right, step, test)
        case ast.Compare(ops=[ast.Is()], comparators=[ast.Constant(value=bool()) as right]):
            yield _expectation(node.left, right, step, test)


def _expectation(left: ast.expr, right: ast.expr, step: ast.stmt, test: _Function) -> _Edit:
    def likelihood(node: ast.expr) -> tuple[bool, bool, bool]:
        is_named = isinstance(node, ast.Name) and bool(_EXPECTED.search(node.id))
        return bool(_other_literal(node)), is_named, not isinstance(node, ast.Call)

    actual, expected = sorted((left, right), key=likelihood)
    if other := _other_literal(expected):
        return _Edit(expected, other, True)
    # No value equals both another and a list that holds it, not even one of NumPy's.
    text = ast.unparse(expected)
    if _is_local(text, test) and text not in re.findall(r"\w+", ast.unparse(actual)):
        # A candidate that reads the variable from the test's frame then finds the new value.
        return _Edit(step, f"{text} = [{text}, None]; ", True, is_inserted=True)
    return _Edit(expected, f"[({text}), None]", True)


def _is_local(name: str, test: _Function) -> bool:
    targets = (t for it in test.body if isinstance(it, ast.Assign) for t in it.targets)
    return name in {*(it.arg for it in test.args.args), *map(ast.unparse, targets)} and (
        name.isidentifier()
    )


def _other_literal(node: ast.expr) -> str | None:
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return None
    more = letters()
    match value:
        case bool():
            return repr(not value)
        case int() | float() if abs(value) < 1e300:
            return repr(other_number(value))
        case str():
            return ascii(value + more)
        case bytes():
            return repr(value + more.encode())
        case list() | tuple():
            return ascii(type(value)([*value, value[0] if value else 0]))
        case dict() if more not in value:
            return ascii(value | {more: 0})
        case set() if more not in value:
            return ascii(value | {more})
    return None


def _is_ordering(node: ast.expr) -> bool:
    """Such a condition may be on a time or a random value, and come out otherwise by chance."""
    return any(isinstance(it, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for it in ast.walk(node))


def _called(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return str(getattr(node.func, "attr", getattr(node.func, "id", "")))
