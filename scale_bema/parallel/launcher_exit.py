"""Noticing that a rank's launcher has ended without telling it.

`deepspeed` is two processes: a runner, which the user starts and signals, and under it one for each
machine, which starts the ranks. The runner dies of SIGTERM and leaves the rest running. Only
launchers are watched, since a job may well outlive the shell that started it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath

import psutil

POLL_SECONDS = 0.2

_DEEPSPEED = "deepspeed.launcher.launch"
_LAUNCHERS = (_DEEPSPEED, "torchrun", "torch.distributed.run")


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
            if not any(PurePath(word).name in _LAUNCHERS for word in words[:4]):
                continue
            # A runner always passes this flag. Without it, the user started this half directly.
            if not any(word.startswith("--enable_each_rank_log=") for word in words):
                return [ancestor]
            over_pdsh = words[words.index(_DEEPSPEED) + 2].startswith("--node_rank=")
            child = _pdsh(words) if over_pdsh else ancestor
            return [ancestor, child, _runner(child)] if child else [ancestor]
    return []


def _pdsh(words: list[str]) -> psutil.Process | None:
    """The pdsh that sent this command, if the job was started on this machine."""
    sent = {word for word in words if not word.startswith("--node_rank=")}
    processes = psutil.process_iter(["name", "cmdline"], ad_value=())
    return next(
        (p for p in processes if p.info["name"] == "pdsh" and sent <= set(p.info["cmdline"])), None
    )


def _runner(child: psutil.Process) -> psutil.Process | None:
    """A runner keeps its child in its own process group. Whoever adopts an orphan is in another."""
    parent, group = child.parent(), os.getpgid(child.pid)
    if group == child.pid:  # a shell's job, which has no runner
        return child
    return parent if parent and os.getpgid(parent.pid) == group else None


def _is_alive(process: psutil.Process | None) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
