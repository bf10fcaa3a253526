"""The scripts in launch/, with real launchers on this machine's loopback."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import ROOT
from tests.ranks import free_port

LAUNCH = ROOT / "launch"
WHOAMI = Path(__file__).with_name("whoami.py")
AWKWARD = ["two words", "$(false); 'x\"", "*", "--nnodes", ""]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

needs_mpi = pytest.mark.skipif(
    not (find_spec("mpi4py") and shutil.which("mpiexec", path=PATH)), reason="needs mpi4py and MPI"
)


def start(command, **env):
    env = os.environ | {"PATH": PATH, "PYTHON": sys.executable} | env
    return subprocess.Popen(command, env=env, text=True, stderr=subprocess.PIPE)


def finish(process):
    try:
        errors = process.communicate(timeout=240)[1]
    finally:
        process.terminate()
    return process.returncode, errors


def meeting_point():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def assert_one_job(processes, folder, launcher, local_ranks):
    for status, errors in map(finish, processes):
        assert status == 0, errors
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    assert [rank["local_rank"] for rank in found] == local_ranks
    for rank in found:
        assert (rank["launcher"], rank["sum"], rank["arguments"]) == (launcher, 3, AWKWARD)
    return found


@pytest.mark.slow
def test_torchrun_joins_two_nodes(tmp_path):
    command = [LAUNCH / "torchrun.sh", WHOAMI, tmp_path, *AWKWARD]
    env = meeting_point() | {"NODES": "2", "RANKS_PER_NODE": "1"}
    nodes = [start(command, NODE_RANK=node, **env) for node in "01"]
    assert_one_job(nodes, tmp_path, "environment", [0, 0])


@pytest.mark.slow
def test_deepspeed_starts_a_hostfiles_slots(tmp_path):
    (tmp_path / "hosts").write_text("# one machine\n\n127.0.0.1 slots=2\n")
    command = [LAUNCH / "deepspeed.sh", WHOAMI, tmp_path, *AWKWARD]
    port = meeting_point()["MASTER_PORT"]
    job = start(command, HOSTFILE=str(tmp_path / "hosts"), NODE_RANK="0", MASTER_PORT=port)
    assert_one_job([job], tmp_path, "environment", [0, 1])


@needs_mpi
@pytest.mark.slow
def test_mpi_ranks_find_each_other_with_no_port_given(tmp_path):
    command = [LAUNCH / "mpi.sh", WHOAMI, tmp_path, *AWKWARD]
    env = {"HYDRA_LAUNCHER": "fork", "HYDRA_IFACE": "lo", "MASTER_ADDR": "127.0.0.1"}
    job = start(command, HOSTS="localhost", RANKS_PER_NODE="2", **env)
    assert_one_job([job], tmp_path, "mpi", [0, 1])


@needs_mpi
@pytest.mark.slow
def test_another_mpis_launcher_is_refused(tmp_path):
    """Its variables say two ranks, while the library finds itself alone."""
    status, errors = finish(start([sys.executable, WHOAMI, tmp_path], MV2_COMM_WORLD_SIZE="2"))
    assert status != 0
    assert "mpiexec started 2 ranks, and mpi4py sees 1" in errors


@pytest.mark.parametrize(
    ("script", "words", "env", "message"),
    [
        ("torchrun.sh", [], {}, "usage:"),
        ("torchrun.sh", ["a.py"], {"NODES": "2", "NODE_RANK": ""}, "NODE_RANK: set it"),
        ("mpi.sh", ["a.py"], {"HOSTS": "localhost", "RANKS_PER_NODE": "x[0]"}, "must be a number"),
        ("mpi.sh", ["a.py", ":"], {"HOSTS": "localhost", "RANKS_PER_NODE": "1"}, "second program"),
        ("deepspeed.sh", ["a.py"], {"HOSTFILE": "absent"}, "No such file"),
        ("deepspeed.sh", ["a.py"], {"HOSTFILE": "empty"}, "names no machine"),
        ("slurm.sbatch", ["a.py"], {"SLURM_JOB_ID": ""}, "submit this file with sbatch"),
        ("slurm.sbatch", ["a.py"], {"SLURM_JOB_ID": "1"}, "give --output_dir"),
    ],
)
def test_a_mistake_starts_nothing(script, words, env, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").write_text("# nobody\r\n\r\n")
    status, errors = finish(start([LAUNCH / script, *words], PYTHON="false", **env))
    assert status != 0
    assert message in errors
