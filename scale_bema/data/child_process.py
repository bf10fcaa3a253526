"""Runs a function in a forked child process.

A rank that tokenises in a child can still answer the other ranks and handle stop signals. It can
kill the child at any moment, and the memory that tokenising took is freed with the child.
"""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import psutil

from scale_bema.errors import ScaleBemaError

T = TypeVar("T")
Say = Callable[[str], None]


def run_in_child(work: Callable[[Say], T], heartbeat: Callable[[], None], say: Say) -> T:
    """Return `work(say)`. `heartbeat` is called meanwhile, and may raise to end the child.

    `os.fork` is used because a rank may be a daemon process, which `multiprocessing` does not allow
    to have children.
    """
    ours, theirs = Pipe(duplex=False)
    parent = os.getpid()
    if not (child := os.fork()):
        _child_main(work, theirs, parent)
    theirs.close()
    try:
        while True:
            kind, value = _receive(ours, child, heartbeat)
            if kind == "returned":
                return value
            say(value)
    finally:
        ours.close()
        os.kill(child, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):  # The child may have no workers.
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _receive(pipe: Connection, child: int, heartbeat: Callable[[], None]) -> tuple[str, Any]:
    # The child's status is checked too, because its workers keep the pipe open after its death.
    while not (pipe.poll(0.05) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE):
        heartbeat()
    with suppress(EOFError):
        if pipe.poll():
            return pipe.recv()
    raise ScaleBemaError(
        "The process that tokenises the data was killed. Is the host out of memory?"
    )


def _child_main(work: Callable[[Say], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        os.setpgid(0, 0)  # One signal to this group then ends its workers too.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A pool ends its workers by SIGTERM.
        gc.freeze()  # A garbage collection would touch, and so copy, the parent's memory pages.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Rust's threads do not survive a fork.
        threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
        pipe.send(("returned", work(lambda text: pipe.send(("said", text)))))
    finally:
        os._exit(0)


def _exit_with_parent(parent: int) -> None:
    """An orphan would go on holding its parent's locks, such as that on the run's folder."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os.killpg(0, signal.SIGKILL)
