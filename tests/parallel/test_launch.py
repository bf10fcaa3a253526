"""A rank's place in its job, from each launcher's variables. test_scripts.py runs the launchers."""

import sys

import pytest

from scale_bema.errors import InputError
from scale_bema.parallel.launch import discover, launcher

SELF = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
TORCHRUN = {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
SBATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "none"),
        (SBATCH, "none"),  # a batch script's own process would wait for 15 ranks that never come
        (SRUN, "slurm"),
        (SRUN | {"PMI_SIZE": "16"}, "slurm"),
        (SRUN | {"PMIX_RANK": "11"}, "slurm"),
        (SRUN | TORCHRUN, "environment"),
        (SRUN | {"PMI_SIZE": "128"}, "mpi"),
        (SRUN | {"PMI_SIZE": "16", "MPI_LOCALRANKID": "0"}, "mpi"),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": "16"}, "mpi"),
        ({"PMI_SIZE": "2"}, "mpi"),
        ({"PMI_SIZE": "2"} | TORCHRUN, "environment"),
    ],
)
def test_the_innermost_launcher_counts(env, expected):
    assert launcher(env) == expected


@pytest.mark.parametrize("env", [{}, SBATCH, {"PMI_SIZE": "1"}, {"LOCAL_RANK": "3"}])
def test_a_process_alone_is_a_job_of_one(env):
    assert discover(env, gpus=0) == SELF


def test_srun_needs_no_more_than_its_own_variables():
    found = discover(SRUN, gpus=8)
    assert 1024 < int(found.pop("MASTER_PORT")) < 32768
    assert found == {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "MASTER_ADDR": "gpu07"}


def test_a_slurm_steps_ranks_share_a_port_that_other_steps_do_not():
    changes = [{}, {"SLURM_PROCID": "2"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "78"}]
    ports = [discover(SRUN | change, gpus=0)["MASTER_PORT"] for change in changes]
    assert ports[0] == ports[1]
    assert len(set(ports)) == 3


def test_a_given_meeting_point_stands():
    given = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "1234"}
    assert given.items() <= discover(SRUN | given, gpus=0).items()


@pytest.mark.parametrize(
    ("nodelist", "first"),
    [
        ("big1", "big1"),
        ("big1,gpu[1-2]", "big1"),
        ("gpu[009,012-013],big1", "gpu009"),
        ("rack[1-2]-n[03-04,7].ib", "rack1-n03.ib"),
    ],
)
def test_ranks_meet_on_the_first_host(nodelist, first):
    assert discover(SRUN | {"SLURM_STEP_NODELIST": nodelist}, gpus=0)["MASTER_ADDR"] == first


def test_the_local_rank_is_the_index_of_a_visible_gpu():
    assert discover(SRUN, gpus=1)["LOCAL_RANK"] == "0"  # as under --gpus-per-task=1
    assert discover(SRUN | TORCHRUN, gpus=8)["LOCAL_RANK"] == "3"
    assert discover(SRUN | TORCHRUN | {"LOCAL_RANK": "1"}, gpus=8)["LOCAL_RANK"] == "1"


@pytest.mark.parametrize(
    ("env", "gpus", "message"),
    [
        (SRUN, 2, "Local rank 3 has no GPU: this process sees 2"),
        (TORCHRUN | {"LOCAL_RANK": "1"}, 1, "Local rank 1 has no GPU"),
        (TORCHRUN | {"RANK": "16"}, 0, "RANK is 16, which a job of WORLD_SIZE 16 does not have"),
        (TORCHRUN | {"RANK": "-1"}, 0, "RANK must be a whole number"),
        (TORCHRUN | {"WORLD_SIZE": ""}, 0, "WORLD_SIZE must be a whole number"),
        (TORCHRUN | {"MASTER_ADDR": ""}, 0, "but not MASTER_ADDR"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[1-"}, 0, "names no host"),
    ],
)
def test_a_launch_that_would_hang_or_share_a_gpu_is_refused(env, gpus, message):
    with pytest.raises(InputError, match=message):
        discover(env, gpus)


def test_mpiexec_without_mpi4py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(InputError, match="`mpi` extra"):
        discover({"PMI_SIZE": "2"}, gpus=0)
