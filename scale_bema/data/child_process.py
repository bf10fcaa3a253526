"""Work in a child process, which can be stopped at any moment and takes its memory with it."""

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


def in_a_child(work: Callable[[Say], T], heartbeat: Callable[[], None], say: Say) -> T:
    """What `work(say)` returns. `heartbeat` is called meanwhile, and may raise to end the child.

    `multiprocessing` would refuse this in a rank that is itself one of its daemons.
    """
    ours, theirs = Pipe(duplex=False)
    parent = os.getpid()
    if not (child := os.fork()):
        _run(work, theirs, parent)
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
        with suppress(ProcessLookupError, PermissionError):  # It has no workers.
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _receive(pipe: Connection, child: int, heartbeat: Callable[[], None]) -> tuple[str, Any]:
    # The workers of a child that has died would keep the pipe open.
    while not (pipe.poll(0.05) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE):
        heartbeat()
    with suppress(EOFError):
        if pipe.poll():
            return pipe.recv()
    raise ScaleBemaError(
        "The process that tokenises the data was killed. Is the host out of memory?"
    )


def _run(work: Callable[[Say], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        os.setpgid(0, 0)  # One signal to this group then ends its workers too.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A pool ends its workers with that.
        gc.freeze()  # A collection would copy every page that holds the parent's objects.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        pipe.send(("returned", work(lambda text: pipe.send(("said", text)))))
    finally:
        os._exit(0)


def _end_with(parent: int) -> None:
    """An orphan would go on holding its parent's locks, such as that on the run's folder."""
    while os.getppid() == parent:
        time.sleep(0.05)
    os.killpg(0, signal.SIGKILL)
