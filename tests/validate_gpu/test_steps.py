"""The runner, on small files of checks that skip, crash and hang."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests import ROOT
from tests.validate_gpu import steps
from tests.validate_gpu.processes import Runner
from tests.validate_gpu.report import Report, Step


@pytest.fixture
def run(tmp_path):
    """Runs the checks in a piece of source. Returns the report and its text."""

    def run(source, *, seconds=60, limit=60):
        file = tmp_path / "test_some.py"
        file.write_text("import os, subprocess, time, pytest\n" + textwrap.dedent(source))
        (tmp_path / "conftest.py").write_text("from tests.conftest import *")
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        runner = Runner(tmp_path, env, time.monotonic() + seconds)
        step = Step(str(file))
        report = Report(tmp_path / "report.md", False, [step], finished=True)
        steps.run_checks(step, [sys.executable], runner, report, limit)
        report.write()
        return report, report.path.read_text()

    # A shell's background job ignores SIGINT, and the pytest that is to be stopped would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run
    signal.signal(signal.SIGINT, before)


def test_a_failure_is_reported_with_its_traceback_and_output(run):
    report, text = run("""
        def test_good(): time.sleep(0.2)
        def test_bad():
            print("rank 1 says so")
            assert 1 + 1 == 3
    """)
    assert not report.passed and re.search(r"\ds call .*::test_good", text)
    for words in ("**Failed", "1 failed, 1 passed", "assert (1 + 1) == 3", "rank 1 says so"):
        assert words in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def test_it(): pytest.skip('needs an engine')", "needs an engine"),
        ("pytest.importorskip('no_such_engine')", "no_such_engine"),
        ("import no_such_engine", "No module named 'no_such_engine'"),
        ("", "exit status 5"),
        ("import atexit; atexit.register(os._exit, 3)\ndef test_it(): pass", "exit status 3"),
        ("def test_it(): os._exit(0)", "pytest did not finish"),
    ],
)
def test_a_skip_or_a_file_that_does_not_run_cleanly_fails(run, source, words):
    report, text = run(source)
    assert not report.passed and words in text


@pytest.mark.slow
def test_checks_that_need_more_cards_are_named_and_left_out():
    pretend = [sys.executable, "-m", "tests.gpu.pretend", "--gpus=1"]
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/gpu/pretend"]
    printed = subprocess.check_output([*pretend, *collect], cwd=ROOT, text=True)
    assert re.search(r"^Left out, as it needs 2 GPUs: \S+on_another_gpu", printed, re.MULTILINE)


@pytest.mark.slow
def test_the_checks_after_a_crash_or_a_hang_still_run(run):
    report, text = run(
        """
        def test_early(): pass
        def test_bad(): assert 1 + 1 == 3
        def test_crash(): os.abort()
        def test_hang(): time.sleep(600)
        @pytest.mark.parametrize("name", ["a b", "c::d"])
        def test_hang_later(name): pass
        """,
        limit=10,
    )
    passed = re.findall(r"\.py::(.*) PASSED", text)
    assert passed == ["test_early", "test_hang_later[a b]", "test_hang_later[c::d]"]
    assert not report.passed
    for words in ("signal 6", "within 10 s", "in test_hang", "assert (1 + 1) == 3"):
        assert words in text


@pytest.mark.slow
def test_the_deadline_ends_every_process_and_fails_the_rest(run, tmp_path):
    report, text = run(
        f"""
        def test_first(): assert 1 + 1 == 3
        def test_slow():
            rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.mkdir(f"{tmp_path}/{{rank.pid}}.pid")
            rank.wait()
        def test_last(): pass
        """,
        seconds=8,
    )
    assert not report.passed and "time ran out" in text and "::test_last" not in text
    assert "assert (1 + 1) == 3" in text
    (pid,) = (int(path.stem) for path in tmp_path.glob("*.pid"))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_file_whose_checks_pass_passes(run):
    report, text = run("def test_it(): pass")
    assert report.passed and "::test_it PASSED" in text


def test_a_file_that_never_started_fails(run):
    report, _ = run("def test_it(): pass", seconds=-1)
    assert not report.passed and "1 not run" in report.verdict()


@pytest.mark.parametrize(
    ("pretend", "met", "passed", "words"),
    [
        (False, True, True, "| 90% | 87% | met |"),
        (False, False, False, "| 90% | 87% | **missed** |"),
        (True, False, True, "| 90% |  | not judged |"),
    ],
)
def test_only_a_real_card_is_held_to_the_targets(pretend, met, passed, words, tmp_path):
    report = Report(tmp_path / "report.md", pretend, [Step("update")])
    report.targets.append({"name": "Update", "goal": "90%", "measured": "87%", "met": met})
    report.finish(report.steps[0], passed=True)
    text = report.path.read_text()
    assert report.passed == passed and words in text
    assert ("This was no GPU run" in text) == pretend
