"""The trainer's recovery from a crash and from a signal, under the real launchers."""

import subprocess

import psutil
import pytest

from scale_bema.metrics import read_attempts
from tests import ROOT
from tests.launch.test_other_hosts import wait_until
from tests.launch.test_scripts import finish, meeting_point, start
from tests.train import runs
from tests.train.test_programs import deepspeed

pytestmark = pytest.mark.slow

RANK_1_DIES_ONCE = """
import os, signal
from scale_bema.train import main, schedule

def seed_or_die(seed, step, step_seed=schedule.step_seed):
    if (step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    return step_seed(seed, step)

schedule.step_seed = seed_or_die
main()
"""


def test_torchrun_restarts_a_run_on_two_nodes_and_it_ends_as_if_unbroken(inputs, whole, tmp_path):
    (tmp_path / "train.py").write_text(RANK_1_DIES_ONCE)
    more = [*runs.BEMA, "--save_every", 3, "--async_save", "false"]
    words = [ROOT / "launch/torchrun.sh", tmp_path / "train.py"]
    command = [*words, *map(str, runs.flags(inputs, tmp_path / "run", *more))]
    env = meeting_point() | {"NODES": "2", "RANKS_PER_NODE": "1", "PET_MAX_RESTARTS": "1"}
    for status, errors in map(finish, [start(command, NODE_RANK=node, **env) for node in "01"]):
        assert status == 0, errors
    assert [a.steps for a in read_attempts(tmp_path / "run")] == [range(1, 4), range(4, 7)]
    runs.assert_same_run(tmp_path / "run", whole)


def test_sigterm_to_deepspeed_ends_its_ranks_after_a_checkpoint(inputs, tmp_path):
    """Their output's reader goes too, as a terminal or an ssh connection would."""
    flags = runs.flags(inputs, tmp_path, "--bema", "--steps", 10**5, "--save_every", 10**5)
    command = deepspeed(2, ROOT / "launch/train.py", *flags)
    job = subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    metrics, family = tmp_path / "metrics.jsonl", []
    try:
        wait_until(lambda: metrics.exists() and "train/loss" in metrics.read_text(), job)
        family = psutil.Process(job.pid).children(recursive=True)
        assert len(family) >= 3
        job.terminate()
        job.stdout.close()
        job.wait()
        # An orphan may stay a zombie, where nobody reaps it.
        wait_until(lambda: not any(map(is_running, family)))
    finally:
        for process in filter(is_running, family):
            process.kill()
        job.kill()
    assert (tmp_path / "stopped").exists()
    assert runs.saved_steps(tmp_path) == [f"step-{max(runs.curve(tmp_path, 'train/loss')):08d}"]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
