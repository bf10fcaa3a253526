"""The scripts that start ranks on other machines, with real launchers and a stand-in for ssh."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.launch.test_scripts import (
    AWKWARD,
    LAUNCH,
    PATH,
    WHOAMI,
    assert_one_job,
    finish,
    meeting_point,
    needs_mpi,
    start,
)

pytestmark = pytest.mark.slow

SSH = Path(__file__).with_name("ssh")
USERS = {
    "HF_HOME": "/data/my cache",
    "NCCL_IB_HCA": "=mlx5_0,^mlx5_1",
    "ANY_OTHER": "$(false) `false` 'a\" ü {0}\nb\\",
    "EMPTY": "",
}
OVER_SSH = {"PATH": f"{SSH.parent}:{PATH}", "HOSTNAME": "login"} | USERS

WAITS = """
import os, runpy, sys, time
from pathlib import Path
from scale_bema.train.preemption import StopSignals

with StopSignals() as signals:
    runpy.run_path({whoami!r})
    while not signals.received:
        time.sleep(0.05)
    time.sleep(0.5)
    Path(sys.argv[1], os.environ["RANK"] + ".saved").touch()
"""


def wait_until(condition, job=None):
    deadline = time.monotonic() + 240
    while not condition():
        assert job is None or job.poll() is None, finish(job)
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_at_home(ranks, hosts):
    for rank, host in zip(ranks, hosts, strict=True):
        expected = USERS | {"HOSTNAME": host}
        assert {name: rank["environment"].get(name) for name in expected} == expected
        assert rank["folder"] == str(Path.cwd())


def test_deepspeed_carries_the_environment_and_waits_for_stopped_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hosts").write_text("# two\r\n\r\nnode0 slots=1\r\nnode1 slots=1")
    Path(".deepspeed_env").write_text('\ufeff# A=1\n\nFROM_FILE="$HF_HOME/x=y"\r\n')
    Path("waits.py").write_text(WAITS.format(whoami=str(WHOAMI)))
    command = [LAUNCH / "deepspeed.sh", "waits.py", tmp_path, *AWKWARD]
    job = start(command, HOSTFILE="hosts", **OVER_SSH, **meeting_point())
    try:
        wait_until(lambda: len([*tmp_path.glob("*.json")]) == 2, job)
    finally:
        job.terminate()
    # Without a pipe to wait on, this shows that the script itself outlasts the ranks.
    assert job.wait(60) == 128 + signal.SIGUSR1
    assert len([*tmp_path.glob("*.saved")]) == 2

    ranks = assert_one_job([], tmp_path, "environment", [0, 0])
    assert_at_home(ranks, ["node0", "node1"])
    assert {rank["environment"]["FROM_FILE"] for rank in ranks} == {"/data/my cache/x=y"}


def test_a_host_that_is_down_ends_the_job(tmp_path):
    (tmp_path / "hosts").write_text("node0 slots=1\ndown slots=1\n")
    env = {"HOSTFILE": str(tmp_path / "hosts"), "PYTHON": sys.executable, **meeting_point()}
    command = [LAUNCH / "deepspeed.sh", WHOAMI, tmp_path]
    done = subprocess.run(
        command, env=os.environ | OVER_SSH | env, text=True, capture_output=True, timeout=45
    )
    assert done.returncode == 255
    assert "down: ssh: connect to host down" in done.stdout


@needs_mpi
def test_mpi_carries_the_environment(tmp_path):
    hosts = ["127.0.0.2", "127.0.0.3"]
    env = {"HYDRA_LAUNCHER_EXEC": str(SSH), "HYDRA_IFACE": "lo", "MASTER_ADDR": "127.0.0.1"}
    command = [LAUNCH / "mpi.sh", WHOAMI, tmp_path, *AWKWARD]
    job = start(command, HOSTS=",".join(hosts), RANKS_PER_NODE="1", **OVER_SSH, **env)
    # Both have this machine's name, so they count as its local ranks.
    assert_at_home(assert_one_job([job], tmp_path, "mpi", [0, 1]), hosts)
