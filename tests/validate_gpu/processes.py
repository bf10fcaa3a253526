"""Running commands under a time limit, so that none hangs and none outlives the run."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from tests import ROOT

_POLL_SECONDS = 0.1
_TAIL = 10_000
_PR_SET_CHILD_SUBREAPER = 36


class Ended(NamedTuple):
    problem: str | None
    """Why the command was stopped, or how it failed."""
    output: str
    """The end of what it printed."""
    seconds: float


@dataclass
class Runner:
    scratch: Path
    env: Mapping[str, str]
    deadline: float
    """By `time.monotonic`."""
    interrupted: str | None = None

    def why_stop(self) -> str | None:
        return self.interrupted or ("time ran out" if time.monotonic() > self.deadline else None)

    def run(
        self, command: Sequence[object], watch: Callable[[], str | None] = lambda: None
    ) -> Ended:
        """`watch` is called while the command runs, and stops it by returning a reason."""
        started = time.monotonic()
        with tempfile.TemporaryFile(dir=self.scratch) as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=self.env, **streams)
            problem = None
            while process.poll() is None and not (problem := self.why_stop() or watch()):
                time.sleep(_POLL_SECONDS)
            if problem:
                _kill([psutil.Process(process.pid)])
            elif status := process.returncode:
                problem = f"exit status {status}" if status > 0 else f"killed by signal {-status}"
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL))
            return Ended(problem, log.read().decode(errors="replace"), time.monotonic() - started)


def adopt_orphans() -> None:
    """Launchers start ranks in sessions of their own, where a process group would miss them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_leftovers() -> None:
    """More than one round, since a process may fork just as it is killed."""
    for _ in range(3):
        _kill(psutil.Process().children())


def _kill(roots: list[psutil.Process]) -> None:
    family = list(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            family += root.children(recursive=True)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=1)  # one that is stuck in the driver may never end
