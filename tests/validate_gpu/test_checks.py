"""The runner, on small files of checks that skip, crash and hang."""

import os
import sys
import textwrap
import time

import psutil
import pytest

from tests import ROOT
from tests.validate_gpu import checks
from tests.validate_gpu.processes import Runner
from tests.validate_gpu.report import Report, Result


@pytest.fixture
def run(tmp_path):
    """Runs the checks in a piece of source. Returns the report, and the results by name."""

    def run(source, *, seconds=60, limit=60):
        file = tmp_path / "test_some.py"
        file.write_text("import os, subprocess, time, pytest\n" + textwrap.dedent(source))
        (tmp_path / "conftest.py").write_text("from tests.conftest import *")
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        runner = Runner(tmp_path, env, time.monotonic() + seconds)
        report = Report(tmp_path / "report.md", False, {str(file): {}}, finished=True)
        checks.run(file, [sys.executable], runner, report, limit)
        return report, report.results[str(file)]

    return run


def outcomes(results):
    return [result.outcome for result in results.values()]


def test_a_failure_is_reported_with_its_traceback_and_output(run):
    report, results = run("""
        def test_good(): time.sleep(0.2)
        def test_bad():
            print("rank 1 says so")
            assert 1 + 1 == 3
    """)
    assert outcomes(results) == ["passed", "failed"] and results["test_good"].seconds >= 0.2
    for words in ("Failed: 1 passed, 1 failed", "assert (1 + 1) == 3", "rank 1 says so"):
        assert words in report.path.read_text()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def test_it(): pytest.skip('needs an engine')", "needs an engine"),
        ("pytest.importorskip('no_such_engine')", "no_such_engine"),
        ("import no_such_engine", "No module named 'no_such_engine'"),
        ("", "exit status 5"),
        ("import atexit; atexit.register(os._exit, 3)\ndef test_it(): pass", "exit status 3"),
    ],
)
def test_a_skip_or_a_file_that_does_not_run_cleanly_fails(run, source, words):
    report, results = run(source)
    assert "failed" in outcomes(results) and not report.passed
    assert words in report.path.read_text()


def test_checks_that_need_more_cards_are_named_and_do_not_fail(run, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpus\naddopts = -m 'not gpus'")
    report, results = run("""
        def test_one(): pass
        @pytest.mark.gpus(2)
        def test_two(): pass
    """)
    assert report.passed and results["test_two"] == Result("left out", note="needs 2 GPUs")


@pytest.mark.slow
def test_the_checks_after_a_crash_or_a_hang_still_run(run):
    _, results = run(
        """
        def test_crash(): os.abort()
        def test_hang(): time.sleep(600)
        @pytest.mark.parametrize("name", ["a b", "c::d"])
        def test_later(name): pass
        """,
        limit=5,
    )
    assert outcomes(results) == ["failed", "failed", "passed", "passed"]
    assert "signal 6" in results["test_crash"].note
    assert "within 5 s" in results["test_hang"].note
    assert "in test_hang" in results["test_hang"].detail


@pytest.mark.slow
def test_the_deadline_ends_every_process_and_fails_the_rest(run, tmp_path):
    started = time.monotonic()
    report, results = run(
        f"""
        def test_first(): pass
        def test_slow():
            rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.mkdir(f"{tmp_path}/{{rank.pid}}.pid")
            rank.wait()
        def test_last(): pass
        """,
        seconds=5,
    )
    assert time.monotonic() - started < 10
    assert outcomes(results) == ["passed", "failed", "not run"] and not report.passed
    (pid,) = (int(path.stem) for path in tmp_path.glob("*.pid"))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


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
    report = Report(tmp_path / "report.md", pretend, {"benchmarks": {}})
    report.targets.append({"name": "Update", "goal": "90%", "measured": "87%", "met": met})
    report.record("benchmarks", "update", Result("passed", 1))
    text = report.path.read_text()
    assert report.passed == passed and words in text
    assert ("This was no GPU run" in text) == pretend
