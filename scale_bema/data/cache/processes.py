"""Forked workers that never outlive their parent."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def forked(work: Callable[[], None]) -> Iterator[None]:
    """Run `work` in a child process, which is killed at the end of the block.

    `multiprocessing` would refuse this in a rank that is itself one of its daemons.
    """
    parent = os.getpid()
    if not (child := os.fork()):
        try:
            gc.freeze()  # A collection would copy every page that holds the parent's objects.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
            threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
            work()
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def cores_of_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return max(1, (cores or 1) // int(local_ranks))


def _end_with(parent: int) -> None:
    """An orphan would go on holding its parent's locks, such as that on the run's folder."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)
