"""Joining the other ranks, under whichever launcher started this one."""

import os
import socket
import subprocess
from datetime import timedelta

import torch
import torch.distributed as dist

from scale_bema.errors import InputError


def start(timeout: timedelta) -> None:
    """Choose this rank's device and open the default process group, unless that is done."""
    if dist.is_initialized():
        return
    os.environ.update(_discover())
    os.environ.setdefault("LOCAL_RANK", "0")
    local_rank, device = int(os.environ["LOCAL_RANK"]), None
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        if local_rank >= gpus:
            raise InputError(
                f"Local rank {local_rank} has no GPU: this process sees {gpus}. Start at most one "
                f"rank for each GPU, and let every rank see all the GPUs of its machine."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        # Left alone, every rank would start a thread on every core.
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
    backend = "nccl" if device else "gloo"
    if os.environ["WORLD_SIZE"] == "1":  # no port is needed, so such jobs never collide
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=timeout, device_id=device)


def _discover() -> dict[str, str]:
    """The variables that torchrun and the DeepSpeed launcher set, where another did not."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return {}
    if "SLURM_STEP_NUM_TASKS" in env and "OMPI_COMM_WORLD_SIZE" not in env:
        return _from_slurm()
    if "OMPI_COMM_WORLD_SIZE" in env or "PMI_SIZE" in env:
        return _from_mpi()
    return {"RANK": "0", "WORLD_SIZE": "1"}


def _from_slurm() -> dict[str, str]:
    env = os.environ
    address = env.get("MASTER_ADDR")
    if address is None:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        address = subprocess.check_output(command, text=True, timeout=60).split()[0]
    return {
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": address,
        # Jobs that share a machine get different ports.
        "MASTER_PORT": env.get("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000)),
    }


def _from_mpi() -> dict[str, str]:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise InputError("Under mpiexec, install the `mpi` extra (mpi4py).") from error
    world, host = MPI.COMM_WORLD, socket.gethostname()
    hosts = world.allgather(host)
    return {
        "RANK": str(world.rank),
        "LOCAL_RANK": str(hosts[: world.rank].count(host)),
        "LOCAL_WORLD_SIZE": str(hosts.count(host)),
        "WORLD_SIZE": str(world.size),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", hosts[0]),
        "MASTER_PORT": os.environ.get("MASTER_PORT", "29500"),
    }
