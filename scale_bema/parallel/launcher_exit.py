"""Noticing that a rank's launcher has ended without telling it.

`deepspeed` is two processes: a runner, which the user starts and signals, and under it one for each
machine, which starts the ranks. Unless it uses pdsh, the runner dies of SIGTERM and leaves the rest
running. Only launchers are watched, since a job may well outlive the shell that started it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

import psutil

POLL_SECONDS = 0.2

_LAUNCHERS = ("deepspeed.launcher.launch", "torchrun", "torch.distributed.run")


@contextmanager
def on_launcher_exit(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback`, from another thread, if this process's launcher ends during the block."""
    launchers, left = _launchers(), threading.Event()

    def watch() -> None:
        while launchers and not left.wait(POLL_SECONDS):
            if not all(map(_is_alive, launchers)):
                callback()
                return

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()
    try:
        yield
    finally:
        left.set()


def _launchers() -> list[psutil.Process | None]:
    """The processes of the innermost launcher. None stands for one that has ended already."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, ProcessLookupError):
            words = ancestor.cmdline()
            if any(PurePath(word).name in _LAUNCHERS for word in words[:4]):
                # DeepSpeed's runner always passes this flag, which a user hardly would.
                has_runner = any(word.startswith("--enable_each_rank_log=") for word in words)
                return [ancestor, _runner(ancestor)] if has_runner else [ancestor]
    return []


def _runner(child: psutil.Process) -> psutil.Process | None:
    """A runner keeps its child in its own process group. Whoever adopts an orphan is in another."""
    parent, group = child.parent(), os.getpgid(child.pid)
    if group == child.pid:  # started over ssh, by a runner that signals it that way too
        return child
    return parent if parent and os.getpgid(parent.pid) == group else None


def _is_alive(process: psutil.Process | None) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
