"""What the trainer and the callbacks print on rank 0, and the metrics that they all log."""

import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

import torch

from scale_bema.averaging.average_set import Choice
from scale_bema.parallel import ranks

if TYPE_CHECKING:
    from scale_bema.hook.bema import BEMA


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

    A thread does the printing, so lines keep coming during one slow step or evaluation.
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
            line = f"{name}: {done / max(total, 1):.0%} after {_duration(elapsed)}"
            if done:
                left = (done_at - started) * total / done - elapsed
                line += f", about {_duration(max(left, 1))} left"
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


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def _print(text: str, file: TextIO | None) -> None:
    """In one write, so that two threads' lines stay whole. What the console lacks is escaped."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    text = f"{text}\n".encode(encoding, "backslashreplace").decode(encoding)
    print(text, end="", file=file, flush=True)


def reported(bema: "BEMA | None") -> dict[str, Choice]:
    """The weights that an evaluation covers, by their name in `eval/<name>/loss`."""
    choices = {"live": Choice("live")}
    if bema is None:
        return choices
    extra = {f"{name}/bema": Choice(average=name) for name in bema.averages.extra}
    return choices | {"bema": Choice()} | extra


def schedules(bema: "BEMA") -> dict[str, float]:
    """α and β by their tags, from the first update on. Before that they may be undefined."""
    config = bema.config
    if bema.step < config.update_after + config.update_freq or not config.uses("update_freq"):
        return {}
    return {"bema/alpha": config.alpha(bema.step), "bema/beta": config.beta(bema.step)}


def peak_bytes() -> int:
    """This rank's peak memory: on its GPU, or without one on the host."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
