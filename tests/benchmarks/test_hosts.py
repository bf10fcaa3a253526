"""Jobs across two hosts in network namespaces. They need root, and are skipped without it."""

import subprocess

import pytest

from benchmarks.scaling.local_hosts import local_hosts, why_unavailable

pytestmark = pytest.mark.slow


def run_on_two_hosts(launcher, *program):
    if reason := why_unavailable(launcher):
        pytest.skip(reason)
    with local_hosts(2) as hosts:
        assert hosts.run(launcher, 1, [str(word) for word in program], limit=240) == 0
    assert hosts.prefix not in subprocess.check_output(["ip", "netns", "list"], text=True)


# The trainer's way of stopping, without its ten seconds of imports.
STOPS_ONCE = """
import os, socket, subprocess, sys, time
from pathlib import Path
from scale_bema.train.preemption import StopSignals

run, attempt = Path(sys.argv[2]), os.environ.get("SLURM_RESTART_COUNT", "0")
with StopSignals() as signals:
    (run / "stopped").unlink(missing_ok=True)
    (run / f"{attempt}.{socket.gethostname()}").touch()
    if attempt == "0":
        while len(list(run.glob("0.*"))) < 2:
            time.sleep(0.05)
        if os.environ["SLURM_PROCID"] == "0":
            subprocess.check_call(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]])
        while not signals.received:
            time.sleep(0.05)
        (run / "stopped").touch()
"""


def test_slurm_restarts_a_job_whose_ranks_stopped_on_its_signal(tmp_path):
    (tmp_path / "rank.py").write_text(STOPS_ONCE)
    run_on_two_hosts("slurm", tmp_path / "rank.py", "--output_dir", tmp_path)
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"rank.py", "0.host0", "0.host1", "1.host0", "1.host1"}
