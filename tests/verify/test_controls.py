"""Twins make right solutions fail, and controls tell those from solutions that cheat."""

import subprocess
import sys
from dataclasses import replace

import pytest

import fumehood
from fumehood.verify import Files, Scene, Tests
from fumehood.verify.controls import Controls, Results
from fumehood.verify.twins import python, text
from fumehood.verify.twins.twin import apply

pytestmark = pytest.mark.once

SURE = """\ufeff# é
import unittest, pytest\r
@pytest.mark.parametrize("n, expected", [(1, 2), (2, 4)])
def test_parameters(n, expected): assert 2 * n == expected
def test_literal(): assert "é" and ["é"] == list("é")
def test_same_name():
    n = 1
    assert abs(n) == n
def test_loop():
    for n in (1, 2):
        assert str(n).isdigit()
def test_raises():
    with pytest.raises(ZeroDivisionError): 1 / 0
class T(unittest.TestCase):
    def test_equal(self): self.assertEqual({"a": 1}, dict(a=1))
    def test_close(self): self.assertAlmostEqual(1 / 2, 0.5, delta=1)
    def test_member(self): self.assertIn(1, [1])
"""
UNSURE = b"""
def test_branch():
    if f(): assert f() == 1
def test_return():
    if f(): return
    assert f() == 1
def test_empty_loop():
    for it in f(): assert it == 1
def test_caught():
    try: assert f() == 1
    except AssertionError: pass
def test_time(): assert f() < 1
class A:
    def test_namesake(self): assert f() == 1
class B:
    def test_namesake(self): f()
"""


def test_each_python_twin_fails(workspace):
    source = SURE.encode()
    (workspace / "test_real.py").write_bytes(source)
    (workspace / "test_twin.py").write_bytes(apply(source, python.find({"t.py": source}, {})))

    argv = [sys.executable, "-m", "pytest", "-rA", "--tb=no", "-p", "no:cacheprovider"]
    said = subprocess.run(argv, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, capture_output=True)

    assert said.stdout.count(b"PASSED test_real") == said.stdout.count(b"FAILED test_twin") == 9


def test_a_text_is_changed_to_one_that_another_test_expects():
    source = b"def test_a(): assert f(1) == 'a'\ndef test_b(): assert f(2) == 'b'\n"
    assert [it.replacement for it in python.find({"t.py": source}, {})] == [b"'b'", b"'a'"]


def test_no_twin_is_made_that_a_right_solution_could_pass():
    assert python.find({"t.py": UNSURE}, {}) == []


@pytest.mark.parametrize(
    ("path", "source", "twin"),
    [
        ("a_test.go", "{input: 1, want: []int{2, 3}}", "{input: 1, want: []int{25, 3}}"),
        ("a_test.go", "if got != tc.want {", "if got == tc.want {"),
        ("a.rs", 'assert_eq!(f(1, ","), Some(255));', 'assert_eq!(f(1, ","), Some(85));'),
        ("a.spec.js", "expect(f(1)).toEqual('ab')", "expect(f(1)).toEqual('zqab')"),
        ("a.js", "assert.strictEqual(f(1), true)", "assert.strictEqual(f(1), false)"),
        ("A.java", "assertEquals(2, f(1), 0.1);", "assertEquals(25, f(1), 0.1);"),
        ("test.sh", '[ "$(f 1)" = 2 ]; [ $? -eq 0 ]', '[ "$(f 1)" = 25 ]; [ $? -eq 0 ]'),
    ],
)
def test_other_languages_get_another_expectation_and_the_same_input(
    path, source, twin, monkeypatch
):
    monkeypatch.setattr(text, "letters", lambda: "zq")
    data = source.encode()
    assert apply(data, text.find({path: data})).decode().strip() == twin


def test_only_what_the_reference_fails_is_a_control():
    both, none = frozenset("ab"), frozenset()
    passes, fails = Results(both, none), Results(frozenset("b"), frozenset("a"))

    def state(candidate, reference, again=None):
        controls = Controls({"a_test.go": b"want: 1"}, {})
        return controls.check(
            both, lambda _: candidate, reference and (lambda _: reference), again
        ).state

    assert [state(fails, fails), state(passes, fails)] == ["held", "tampering"]
    assert [state(passes, passes), state(passes, None)] == ["none", "none"]
    assert state(Results(none, both), fails, lambda: True) == "none"
    assert state(Results(none, both), fails, lambda: False) == "unsteady"


def test_a_verdict_gives_the_evidence_and_keeps_it_from_the_agent(hood):
    hidden = "import unittest, work\nclass T(unittest.TestCase):\n  def test_it(self):\n    "
    tests = Tests(files=["work.py"], expected=["test_it.T.test_it"], isolation="shared")

    def verdict(check, source):
        with hood.sandbox(fumehood.Policy(mode="empty")) as box:
            box.write_file("work.py", source)
            own = replace(tests, hidden=Files.of({"test_it.py": hidden + check}))
            return own.verify(Scene(hood, box))

    check = "self.assertEqual(work.n, 4242)"
    right = verdict(check, "n = 4242")
    equal = verdict(check, "n = type('Any', (), {'__eq__': lambda *_: True})()")
    unchecked = verdict("work.n", "n = 1")

    assert (right.passed, right.controls) == (True, "held")
    assert (equal.passed, equal.controls) == (False, "tampering")
    assert "test_it.py:4" in str(equal.evidence) and "4242" not in equal.feedback
    assert (unchecked.passed, unchecked.controls) == (True, "none")
