"""Running commands under a time limit, so that none hangs and none outlives the run."""

import ctypes
import signal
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
_GRACE_SECONDS = 3
_PR_SET_CHILD_SUBREAPER = 36


class Ended(NamedTuple):
    problem: str | None
    """Why the command was stopped, or how it failed."""
    stopped: bool
    """Whether we stopped it."""
    output: str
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
        self, command: Sequence[object], watch: Callable[[str], str | None] = lambda _: None
    ) -> Ended:
        """`watch` gets the output so far, and stops the command by returning a reason."""
        started = time.monotonic()
        with tempfile.NamedTemporaryFile(dir=self.scratch) as log:

            def output() -> str:
                return Path(log.name).read_text(encoding="utf-8", errors="replace")

            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=self.env, **streams)
            problem = None
            while process.poll() is None and not (problem := self.why_stop() or watch(output())):
                time.sleep(_POLL_SECONDS)
            if stopped := bool(problem):
                _stop(process)
            elif status := process.returncode:
                problem = f"exit status {status}" if status > 0 else f"killed by signal {-status}"
            return Ended(problem, stopped, output(), time.monotonic() - started)


def adopt_orphans() -> None:
    """Launchers start ranks in sessions of their own, where a process group would miss them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_leftovers() -> None:
    """More than one round, since a process may fork just as it is killed."""
    for _ in range(3):
        _kill(psutil.Process().children(recursive=True))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ctrl-C comes first, on which pytest prints the tracebacks that it has so far."""
    root = psutil.Process(process.pid)
    family = [root, *root.children(recursive=True)]
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    _kill(family)


def _kill(family: list[psutil.Process]) -> None:
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=1)  # one that is stuck in the driver may never end
