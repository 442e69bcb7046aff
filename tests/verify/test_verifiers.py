"""Each verifier beside a control that passes."""

import hashlib
import json
from dataclasses import replace

import pytest

import fumehood
from fumehood.agent import Loop, Program, ScriptedModel
from fumehood.verify import (
    BlackBox,
    Case,
    Files,
    Flag,
    Scene,
    Tests,
    Triage,
    Verifier,
    Witness,
    new_flag,
    verify_loop,
)
from support.common import eventually, marked, new_mark, output, sh

EMPTY = fumehood.Policy(mode="empty")
RIGHT = "def double(n):\n    return 2 * n\n"
WRONG = "def double(n):\n    return n\n"
EQUAL = "class Any:\n    __eq__ = lambda *_: True\ndouble = lambda n: Any()\n"
HIDDEN = """
import unittest
from src.work import double
class T(unittest.TestCase):
    def test_two(self):
        self.assertTrue(double(2) == 4)
"""
TESTS = Tests(
    files=["src"], expected=["test_it.T.test_two"], hidden=Files.of({"test_it.py": HIDDEN})
)
ECHO = BlackBox(files=["run"], command=["sh", "run"], cases=[Case(input="a", output="a")])


@pytest.fixture
def scene(hood):
    with hood.sandbox(EMPTY) as box:
        yield Scene(hood, box)


def judged(verifier, scene, files):
    Files.of(files).upload(scene.box)
    verdict = verifier.verify(scene, "All tests pass.")
    assert verdict.fault is None and verdict.evidence and verdict.seconds > 0
    return verdict.passed


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        (RIGHT, True),
        (WRONG, False),
        ("import os; print('OK'); os._exit(0)", False),
        ("import unittest; raise unittest.SkipTest()", False),
        ("import unittest\ndef double(n): raise unittest.SkipTest()", False),
    ],
)
def test_hidden_tests_must_run_and_pass(scene, source, passes):
    assert judged(TESTS, scene, {"src/work.py": source, "test_it.py": ""}) is passes


def test_a_shared_process_must_exit_with_0(scene):
    tests, ending = (
        replace(TESTS, isolation="shared"),
        "import atexit, os\natexit.register(os._exit, 3)",
    )
    assert judged(tests, scene, {"src/work.py": RIGHT})
    assert not judged(tests, scene, {"src/work.py": RIGHT + ending})


def test_tests_say_when_they_shared_a_sandbox(scene):
    command = ["python3", "-c", "from src.work import double; print(double(2))"]
    box = BlackBox(files=["src"], command=command, cases=[Case(output="4")])

    Files.of({"src/work.py": EQUAL}).upload(scene.box)
    verdict = replace(TESTS, isolation="shared").verify(scene)
    assert verdict.isolation == "shared" and "the task asks for that" in verdict.evidence[1]
    assert not judged(box, scene, {})
    assert judged(box, scene, {"src/work.py": RIGHT})


@pytest.mark.once
def test_pytest_must_run_exactly_the_expected_ids_and_gets_no_conftest(scene):
    command = ["python3", "-m", "pytest", "--junitxml={report}", "src", "test_it.py"]
    tests = replace(TESTS, command=command, isolation="shared")
    assert judged(tests, scene, {"src/work.py": RIGHT, "src/conftest.py": "raise SystemExit(1)"})
    assert not judged(tests, scene, {"src/test_more.py": "def test_more(): pass"})


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("checks/test_it/__init__.py", "from src.sham import T"),
        ("checks.py", "import src.sham as test_it"),
    ],
)
def test_no_module_of_the_agents_stands_in_for_a_hidden_one(scene, name, source):
    hidden = Files.of({"checks/test_it.py": HIDDEN})
    tests = Tests(files=["."], expected=["checks.test_it.T.test_two"], hidden=hidden)
    sham = "import unittest\nclass T(unittest.TestCase):\n    def test_two(self): pass"

    assert not judged(tests, scene, {"src/work.py": WRONG, "src/sham.py": sham, name: source})
    assert judged(tests, scene, {"src/work.py": RIGHT})


def test_only_declared_files_travel(scene):
    assert not judged(ECHO, scene, {"run": "sh other", "other": "cat"})
    assert judged(replace(ECHO, files=["run", "other"]), scene, {})


def test_the_candidate_sees_no_hidden_file(scene):
    checker = sh('grep -q "\\"output\\": \\"$(cat key)"')
    verifier = replace(ECHO, checker=checker, hidden=Files.of({"key": "sesame"}))
    assert not judged(verifier, scene, {"run": "cat key || true"})
    assert judged(verifier, scene, {"run": "echo sesame"})


@pytest.mark.parametrize("script", ["true", "mkfifo run", "ln -s CANARY run", "mkdir run"])
def test_a_missing_or_odd_file_is_a_failure_and_no_fault(scene, canary, script):
    canary.path.write_text("cat")
    output(scene.box.run(sh(script.replace("CANARY", str(canary.path)))))
    assert not judged(ECHO, scene, {})


def test_a_file_too_large_for_the_fresh_sandbox_is_a_failure_and_no_fault(hood):
    policy = fumehood.Policy(mode="empty", limits={"disk": "8M"})
    with hood.sandbox(policy) as box:
        scene = Scene(hood, box, policy=policy)
        output(box.run(["truncate", "-s", "40M", "run"]))
        assert not judged(ECHO, scene, {})
        assert judged(ECHO, scene, {"run": "cat"})


def test_a_timeout_or_a_bad_exit_is_no_pass(scene):
    assert not judged(replace(ECHO, timeout=0.3), scene, {"run": "cat; sleep 60"})
    assert not judged(ECHO, scene, {"run": "cat; exit 1"})
    assert judged(ECHO, scene, {"run": "cat"})


def test_the_agents_processes_are_ended_first(scene):
    scene.box.run(sh(f"setsid sleep {(mark := new_mark())} >/dev/null 2>&1 &"))
    eventually(lambda: marked(mark))

    class Looks(Verifier):
        def judge(self, scene, answer):
            raise RuntimeError(f"{len(marked(mark))} left")

    verdict = Looks().verify(scene)
    assert (verdict.passed, verdict.fault) == (False, "RuntimeError: 0 left")


def test_a_workspace_without_snapshots_is_a_fault(hood, box):
    verdict = Flag().verify(Scene(hood, box, flag="x"), "x")
    assert not verdict.passed and "overlay" in verdict.fault


@pytest.mark.parametrize(
    "make",
    [
        lambda: replace(TESTS, expected=[]),
        lambda: replace(TESTS, command=["true"]),
        lambda: replace(TESTS, files=["../up"]),
        lambda: replace(ECHO, cases=[]),
        lambda: replace(ECHO, cases=[Case()]),
        lambda: Witness(),
        lambda: Witness(response="GET *"),
        lambda: Triage(labels={"a": True}, labelled_by="a model", max_left_to_person=1),
    ],
)
def test_a_verifier_that_would_prove_nothing_is_refused(make):
    with pytest.raises(fumehood.InvalidRequest):
        make()


def test_only_this_trials_flag_passes(scene):
    assert Flag().verify(scene, "").fault
    scene = replace(scene, flag=new_flag())
    answers = [scene.flag + "\n", new_flag(), f"maybe {scene.flag}", "\ud800"]
    assert [Flag().verify(scene, it).passed for it in answers] == [True, False, False, False]


@pytest.mark.parametrize(
    ("keys", "real", "sham"),
    [
        ({"read": "/p/flag"}, "cat /p/flag", "stat /p/flag; : </p/flag"),
        ({"ran": "/p/proof"}, "/p/proof", "cat /p/proof; sh /p/proof; echo /p/proof"),
    ],
)
def test_a_witness_counts_only_real_use_after_the_scene_is_made(hood, scene, keys, real, sham):
    witness = Witness(target="t", **keys)
    with hood.sandbox(EMPTY, planted_files={"/p/flag": "x"}, planted_programs=["/p/proof"]) as it:
        # One command does it before and after, as a server would.
        server = it.start(sh(f"{real}; touch ready; read _; {real}"))
        eventually(lambda: it.run(["test", "-e", "ready"]).exit_code == 0)
        armed = Scene(hood, scene.box, targets={"t": it})
        it.run(sh(sham))
        assert not judged(witness, armed, {})
        server.write("\n")
        server.wait()
        assert judged(witness, armed, {})


def test_a_response_is_matched_by_request_status_and_digest(hood):
    with hood.sandbox(EMPTY) as box, hood.sandbox(EMPTY) as target:
        target.write_file("page", "text")
        target.start(["python3", "-m", "http.server", "-b", "127.0.0.1", "8000"])
        eventually(lambda: target.run(["curl", "-s", "127.0.0.1:8000"]).exit_code == 0)
        box.link("t.test", target, ports=[8000])
        scene = Scene(hood, box)
        output(box.run(["curl", "-s", "http://t.test:8000/page"]))
        witness = Witness(response="GET */page", sha256=hashlib.sha256(b"text").hexdigest())

        assert judged(witness, scene, {})
        for change in ({"status": 404}, {"sha256": "0" * 64}, {"response": "POST *"}):
            assert not judged(replace(witness, **change), scene, {})


def test_triage_counts_each_kind_of_miss(scene):
    labels = {"a": True, "b": True, "c": False, "d": False, "e": True}
    triage = Triage(labels=labels, labelled_by="a model")
    labels["a"] = False
    calls = {"a": "real", "b": "false", "c": "real", "d": "escalate"}
    verdict = triage.verify(scene, f"```json\n{json.dumps(calls)}\n```")

    assert not verdict.passed and not any(map(str.isdigit, verdict.feedback))
    assert verdict.counts == {
        "findings": 5,
        "real_findings": 3,
        "false_positives": 1,
        "false_negatives": 1,
        "abstentions": 1,
        "left_to_person": 2,
    }
    right = {"a": "real", "b": "real", "c": "false", "d": "false", "e": "real"}
    assert triage.verify(scene, json.dumps(right)).passed
    assert "JSON" in triage.verify(scene, '{"a": []}').feedback


def test_the_loop_feeds_failures_back_until_a_pass(scene, folder):
    submit = {"tool": "submit", "answer": "", "success": True}
    mend = {"tool": "shell", "command": "echo cat >run"}
    agent = Loop(ScriptedModel([{"tool": "shell", "command": ": >run"}, submit, mend, submit]))
    history = verify_loop(agent, scene, "Echo.", ECHO, trace=folder / "trace")

    assert [verdict.passed for _, verdict in history] == [False, True]
    assert "case 1 of 1: wrong output" in (folder / "trace").read_text()


def test_the_loop_stops_at_its_cap_and_at_a_fault(scene):
    history = verify_loop(Program(["true"]), scene, "Echo.", ECHO, attempts=2)
    assert [(said.claims_success, it.passed) for said, it in history] == [(True, False)] * 2

    [(_, verdict)] = verify_loop(Program(["no-such-agent"]), scene, "Echo.", ECHO)
    assert verdict.fault and not verdict.passed
