"""When the Slurm template queues its job again. test_hosts.py runs it under a real Slurm."""

import os
import subprocess

import pytest

from tests import ROOT

TEMPLATE = ROOT / "launch/slurm.sbatch"
RUN = "my $run"
SAVES = f"touch '{RUN}/stopped'"


@pytest.fixture
def submit(tmp_path):
    """Runs the template with a shell command for `srun`. Returns its status and scontrol's call."""

    def run(srun, flags=("--output_dir", RUN), **env):
        (tmp_path / RUN).mkdir()
        for name, body in (("srun", srun), ("scontrol", 'printf %s "$*" >called')):
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | env
        done = subprocess.run([TEMPLATE, "train.py", *flags], cwd=tmp_path, env=env, timeout=60)
        called = tmp_path / "called"
        return done.returncode, called.read_text() if called.exists() else None

    return run


@pytest.mark.parametrize(
    ("srun", "outcome"),
    [
        ("true", (0, None)),
        (SAVES, (0, "requeue 7")),
        (f"kill -USR1 $PPID; {SAVES}", (0, "requeue 7")),
        (f"kill -TERM $PPID; {SAVES}", (0, None)),
        (f"{SAVES}; exit 3", (3, None)),
    ],
    ids=["finished", "saved", "warned too", "cancelled", "failed"],
)
def test_only_a_saved_and_unfinished_run_is_queued_again(submit, srun, outcome):
    assert submit(srun) == outcome


def test_the_last_output_dir_counts_in_any_spelling(submit):
    assert submit(SAVES, ["--output_dir", "other", f"--output-dir={RUN}"]) == (0, "requeue 7")


@pytest.mark.parametrize("flags", [["--report_dir=r"], ["--report_dir", "r", "--output_dir", RUN]])
def test_the_benchmark_needs_no_run_and_is_never_queued_again(submit, flags):
    assert submit(SAVES, flags) == (0, None)


def test_an_array_task_queues_only_itself(submit):
    assert submit(SAVES, SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="2") == (0, "requeue 7_2")


@pytest.mark.parametrize(("restarts", "outcome"), [("2", (0, "requeue 7")), ("3", (1, None))])
def test_restarts_are_limited(submit, restarts, outcome):
    assert submit(SAVES, SLURM_RESTART_COUNT=restarts, MAX_REQUEUES="3") == outcome
