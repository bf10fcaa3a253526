"""Real ranks for tests, forked from a process that has already imported the engine.

Importing takes ten seconds and a fork takes none, so every test can afford fresh ranks.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import re
import secrets
import socket
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

from tests import DEVICE

TIMEOUT = 180

# When Megatron overlaps its collectives, a thread of gloo's has been seen to crash in malloc. Only
# these tests run again after such a crash. Each is a regular expression for a part of a test's id.
GLOO_MAY_CRASH = (
    r"/megatron(_lm)?/.*::.*overlap",
    r"engines/megatron/.*::.*(precision-aware|test_layer_wise_muon)",
)


class RankFailed(Exception):
    pass


def run_ranks(world_size, function, *args, preload, **kwargs):
    """Call a module-level `function` on each rank and return the results in rank order.

    `preload` names the module that imports the engine; there is one parent process for each.
    The first rank that fails ends the others, as under a launcher.
    """
    call = pickle.dumps((function, args, kwargs))
    try:
        return _run_once(world_size, call, preload)
    except RankFailed as failure:
        if not _is_known_gloo_crash(str(failure)):
            raise
        warnings.warn(f"Running again after a crash outside Python: {failure}", stacklevel=2)
        return _run_once(world_size, call, preload)


def _is_known_gloo_crash(log):
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    listed = any(re.search(pattern, test) for pattern in GLOO_MAY_CRASH)
    # faulthandler names a "Current thread" if the one that crashed runs Python, as it would in a
    # crash of our own C code.
    return listed and "Segmentation fault" in log and "Current thread" not in log


def _run_once(world_size, call, preload):
    with tempfile.TemporaryDirectory() as folder:
        failed = _parent(preload).submit(_launch, world_size, call, Path(folder)).result()
        logs = [Path(folder, f"{rank}.log").read_text() for rank in range(world_size)]
        if failed is not None:
            _, fatal, dump = logs[failed].partition("Fatal Python error")
            log = fatal + dump if fatal else logs[failed][-6000:]
            raise RankFailed(f"Rank {failed} failed or hung:\n{log}")
        print(*logs, sep="", end="")
        return [pickle.loads(Path(folder, f"{r}.out").read_bytes()) for r in range(world_size)]


@functools.cache
def _parent(preload):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, importlib.import_module, (preload,))


def free_port():
    """One below those that Linux hands out, or tests beside these could get it before the ranks."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", 15_000 + secrets.randbelow(14_000)))
            return probe.getsockname()[1]


def _launch(world_size, call, folder):
    """Returns the first rank that failed, if any."""
    port = free_port()
    gc.freeze()  # the engines collect garbage often, and need not walk all that was imported
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_rank, args=(rank, world_size, port, call, folder))
        for rank in range(world_size)
    ]
    for rank, process in enumerate(ranks):
        (folder / f"{rank}.log").touch()
        process.start()
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    deadline = time.monotonic() + TIMEOUT + 5
    try:
        while running:
            ended = wait(list(running), timeout=max(0, deadline - time.monotonic()))
            if not ended:
                return min(running.values())
            for sentinel in ended:
                rank = running.pop(sentinel)
                ranks[rank].join()
                if ranks[rank].exitcode:
                    return rank
        return None
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _rank(rank, world_size, port, call, folder):
    import torch
    import torch.distributed as dist

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(2)
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        LOCAL_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    status = 1
    try:
        if DEVICE == "cuda":
            torch.cuda.set_device(rank)
            torch.backends.cudnn.deterministic = True
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=TIMEOUT))
        store = dist.distributed_c10d._get_default_store()
        function, args, kwargs = pickle.loads(call)
        (folder / f"{rank}.out").write_bytes(pickle.dumps(function(*args, **kwargs)))
        # Rank 0 serves the store, so it leaves last.
        store.set(f"finished/{rank}", "yes")
        if rank == 0:
            store.wait([f"finished/{other}" for other in range(world_size)])
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
