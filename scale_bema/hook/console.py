"""What rank 0 prints: lines of text, and the progress of work that takes a while."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TextIO

from scale_bema.parallel import ranks

Advance = Callable[[float], None]
"""Takes the amount of work done since its last call."""
ShowProgress = Callable[[str, float], AbstractContextManager[Advance]]
"""Takes the name and the amount of some work."""

FIRST_SECONDS = 2.0
"""Work that ends sooner prints nothing."""


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print on rank 0."""
    if lines and ranks.rank() == 0:
        _print("\n".join(lines), file)


@contextmanager
def heartbeat(name: str, total: float, file: TextIO | None = None) -> Iterator[Advance]:
    """Print the share done and the time left every 15 s, and in long work every minute.

    A thread prints, so that one slow step or pass is no silence either.
    """
    started = time.monotonic()
    done, done_at, ended = 0.0, started, threading.Event()

    def advance(amount: float) -> None:
        nonlocal done, done_at
        done, done_at = done + amount, time.monotonic()

    def beat() -> None:
        pause = FIRST_SECONDS
        while not ended.wait(pause):
            elapsed = time.monotonic() - started
            line = f"{name}: {done / max(total, 1):.0%} after {_clock(elapsed)}"
            if done:
                left = (done_at - started) * total / done - elapsed
                line += f", about {_clock(max(left, 1))} left"
            _print(line, file)
            pause = min(max(15, elapsed / 40), 60)

    thread = threading.Thread(target=beat, name="scale_bema progress", daemon=True)
    if ranks.rank() == 0:
        thread.start()
    try:
        yield advance
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def _print(text: str, file: TextIO | None) -> None:
    """One write, so that two threads' lines stay whole. A console that lacks θ₀ must not raise."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(
        f"{text}\n".encode(encoding, "backslashreplace").decode(encoding),
        end="",
        file=file,
        flush=True,
    )
