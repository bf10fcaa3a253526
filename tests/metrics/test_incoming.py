"""A logger in one process, while another process holds the folder."""

import subprocess
import sys

import pytest

from scale_bema.errors import CheckpointError, InputError
from scale_bema.metrics import MetricLogger
from tests.metrics.test_logger import QUIET, assert_every_sink_shows, attempt
from tests.parallel.other_job import other_job


def in_another_process(folder, *calls):
    """Returns its error, if any."""
    program = f"""
import sys, scale_bema.metrics as m
with m.MetricLogger(sys.argv[1]) as metrics:
    for call in {calls}:
        metrics.log(*call)
"""
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def test_an_evaluation_adds_its_points_while_the_run_goes_on(tmp_path):
    with MetricLogger(folder := tmp_path / "run", QUIET, resume_step=0) as metrics:
        for step in range(1, 7):
            metrics.log(step, {"loss": 1})
            if step == 3:
                assert not in_another_process(folder, *((n, {"score": n}) for n in (2, 5, 9)))
            metrics.flush()
    losses = [(step, 1) for step in range(1, 7)]
    assert_every_sink_shows(folder, {"loss": losses, "score": [(2, 2), (5, 5), (9, 9)]})


@pytest.mark.parametrize("step", [2, 3, 11])
def test_a_second_job_is_refused_at_its_first_point(tmp_path, step):
    with MetricLogger(tmp_path, QUIET) as metrics:
        for logged in (2, 4):
            metrics.log(logged, {"loss": 1})
    with other_job(tmp_path), pytest.raises(InputError, match=r"Another job .* logs loss"):
        MetricLogger(tmp_path, QUIET).log(step, {"loss": 9})
    assert not (tmp_path / "incoming").exists()


def test_waiting_points_never_displace_those_of_the_run(tmp_path, caplog):
    with MetricLogger(folder := tmp_path / "run", QUIET) as metrics:
        calls = [(step, {"loss": 9}) for step in (2, 3, 4)]  # No curve shows a second job yet.
        assert not in_another_process(folder, *calls, (2, {"score": 1}), (2, {"score": 2}))
        for step in range(1, 7):
            metrics.log(step, {"loss": 1})
    assert_every_sink_shows(folder, {"loss": [(n, 1) for n in range(1, 7)], "score": [(2, 2)]})
    assert "failed" not in caplog.text


@pytest.mark.parametrize("resumed", [False, True])
def test_points_outlast_the_job_that_they_were_for(resumed, tmp_path):
    attempt(folder := tmp_path / "run", 0, 4, 1)
    with other_job(folder):
        evaluator = MetricLogger(folder, QUIET)
        for step in (2, 4):
            evaluator.log(step, {"score": 7})
    if resumed:
        attempt(folder, 2, 4, 1)
    evaluator.close()
    scores = [(2, 7)] if resumed else [(2, 7), (4, 7)]
    assert_every_sink_shows(folder, {"loss": [(n, 1) for n in range(1, 5)], "score": scores})


def test_a_logger_that_has_lost_the_folder_writes_no_more(tmp_path):
    first = MetricLogger(folder := tmp_path / "run", QUIET)
    for step in (2, 1):
        first.log(step, {"loss": 1})
    (folder / ".lock").unlink()
    with other_job(folder):
        before = (folder / "metrics.jsonl").read_bytes()
        with pytest.raises(CheckpointError, match="lost its lock"), first:
            first.log(3, {"loss": 1})
        assert (folder / "metrics.jsonl").read_bytes() == before
