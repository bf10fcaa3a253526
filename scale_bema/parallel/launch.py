"""Opening the default process group under torchrun, DeepSpeed's launcher, Slurm or MPI."""

import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Mapping
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist

from scale_bema.errors import InputError, ScaleBemaError

Launcher = Literal["environment", "mpi", "slurm", "none"]

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
_SINGLE_PROCESS = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


def start(timeout: timedelta) -> None:
    """Choose this rank's device and open the default process group, unless that is done."""
    if dist.is_initialized():
        return
    env = os.environ
    env.update(discover(env, torch.cuda.device_count() if torch.cuda.is_available() else 0))
    device = None
    if torch.cuda.is_available():
        device = torch.device("cuda", int(env["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in env:
        # By default every rank would start a thread on every core.
        local_ranks = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    backend = "nccl" if device else "gloo"
    if int(env["WORLD_SIZE"]) == 1:  # no port is needed, so such jobs never collide
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_attempt_id(store, rank, size, timeout), store)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device
        )


def _attempt_id(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A new name that the ranks of this attempt agree on, to put before all their keys in `store`.

    torchrun keeps its store when it restarts the ranks, which would then read the addresses and
    barrier counts of the dead ones. Its restart count is no such name, because machines count
    differently. So each rank draws a ticket that nobody has had, and rank 0 answers them all.
    """
    tickets = "scale_bema/tickets"
    if rank:
        name = store.get(f"{tickets}/{store.add(tickets, 1)}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name, answered = f"scale_bema/{secrets.token_hex(8)}", 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (present := 1 + store.add(f"{name}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise ScaleBemaError(f"Only {present} of {size} ranks had started after {timeout}.")
        drawn = store.add(tickets, 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"{tickets}/{ticket}", name)
        answered = drawn
        time.sleep(0.01)
    return name


def launcher(env: Mapping[str, str]) -> Launcher:
    """The launcher that started this process. If launchers are nested, the innermost one."""
    if "RANK" in env and "WORLD_SIZE" in env:
        return "environment"
    if "SLURM_STEP_NUM_TASKS" in env:
        # Under srun alone, PMI_SIZE equals the task count. An mpiexec inside a Slurm job starts one
        # task on each machine, which then starts the ranks, so the counts may differ.
        tasks = env["SLURM_STEP_NUM_TASKS"]
        under_mpiexec = "OMPI_COMM_WORLD_SIZE" in env or "MPI_LOCALRANKID" in env
        return "mpi" if under_mpiexec or env.get("PMI_SIZE", tasks) != tasks else "slurm"
    return "mpi" if any(name in env for name in (*_MPI_SIZES, "PMIX_RANK")) else "none"


def discover(env: Mapping[str, str], gpus: int) -> dict[str, str]:
    """The variables that torchrun would have set, for a process that sees `gpus` GPUs."""
    kind = launcher(env)
    readers = {"environment": _from_torchrun_variables, "slurm": _from_slurm, "mpi": _from_mpi}
    found = readers[kind](env) if kind in readers else {**_SINGLE_PROCESS}
    if gpus == 1 and kind in ("slurm", "mpi"):
        # The scheduler gave each task a GPU of its own, and DeepSpeed takes LOCAL_RANK for its
        # index. If two ranks do share one GPU, NCCL reports it.
        found["LOCAL_RANK"] = "0"
    if 0 < gpus <= int(found["LOCAL_RANK"]):
        raise InputError(
            f"Local rank {found['LOCAL_RANK']} has no GPU: this process sees {gpus}. Start at "
            f"most one rank for each GPU, and let every rank see all the GPUs of its machine."
        )
    if "OMPI_COMM_WORLD_LOCAL_RANK" in env:  # DeepSpeed insists that the two agree
        found["OMPI_COMM_WORLD_LOCAL_RANK"] = found["LOCAL_RANK"]
    return found


def _from_torchrun_variables(env: Mapping[str, str]) -> dict[str, str]:
    rank, size = _int_variable(env, "RANK"), _int_variable(env, "WORLD_SIZE")
    if rank >= size:
        raise InputError(f"RANK is {rank}, which a job of WORLD_SIZE {size} does not have.")
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if size > 1 and not env.get(name):
            raise InputError(f"RANK and WORLD_SIZE are set, but not {name}, where the ranks meet.")
    # A script that exports RANK for each of srun's tasks may leave the local rank out.
    local = next((name for name in ("LOCAL_RANK", "SLURM_LOCALID") if name in env), None)
    return {"LOCAL_RANK": str(_int_variable(env, local) if local else 0)}


def _from_slurm(env: Mapping[str, str]) -> dict[str, str]:
    # Jobs and steps that share a machine get different ports, below the kernel's ephemeral ones.
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return {
        "RANK": str(_int_variable(env, "SLURM_PROCID")),
        "LOCAL_RANK": str(_int_variable(env, "SLURM_LOCALID")),
        "WORLD_SIZE": str(_int_variable(env, "SLURM_STEP_NUM_TASKS")),
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_host(env.get("SLURM_STEP_NODELIST", "")),
        "MASTER_PORT": env.get("MASTER_PORT") or str(15000 + zlib.crc32(step.encode()) % 14000),
    }


def _first_host(nodelist: str) -> str:
    """`gpu[07-09,12],big1` gives `gpu07`. Parsed here, because containers often lack scontrol."""
    host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise InputError(
            f"SLURM_STEP_NODELIST is {nodelist!r}, which names no host. Set MASTER_ADDR to the "
            f"machine of rank 0."
        )
    return host


def _from_mpi(env: Mapping[str, str]) -> dict[str, str]:
    started = next((_int_variable(env, name) for name in _MPI_SIZES if name in env), None)
    if started == 1:
        return {**_SINGLE_PROCESS}
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"Under mpiexec, the ranks find each other with mpi4py, which does not load: {error}. "
            f"Install scale_bema with its `mpi` extra."
        ) from error
    world, host = MPI.COMM_WORLD, socket.gethostname()
    if started not in (None, world.size):
        # Each rank would otherwise train alone, as rank 0 of 1.
        raise InputError(
            f"mpiexec started {started} ranks, and mpi4py sees {world.size}: they belong to "
            f"different MPI installations. Use the mpiexec of the library that mpi4py loads."
        )
    hosts = world.allgather(host)
    address, port = world.bcast(_rendezvous_address(env, host) if world.rank == 0 else None)
    return {
        "RANK": str(world.rank),
        "LOCAL_RANK": str(hosts[: world.rank].count(host)),
        "LOCAL_WORLD_SIZE": str(hosts.count(host)),
        "WORLD_SIZE": str(world.size),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }


def _rendezvous_address(env: Mapping[str, str], host: str) -> tuple[str, str]:
    with socket.socket() as probe:
        probe.bind(("", 0))
        free_port = probe.getsockname()[1]
    return env.get("MASTER_ADDR") or host, env.get("MASTER_PORT") or str(free_port)


def _int_variable(env: Mapping[str, str], name: str) -> int:
    value = env.get(name)
    if value is None or not re.fullmatch(r"[0-9]{1,9}", value.strip()):
        raise InputError(f"The launcher's {name} must be a whole number from 0 up, not {value!r}.")
    return int(value)
