"""Another process that holds a folder's lock, or tries to."""

import subprocess
import sys
from contextlib import contextmanager

_PROGRAM = """
import pathlib, sys
from scale_bema.parallel.lock import Lock
with Lock(pathlib.Path(sys.argv[1], ".lock")):
    print("held", flush=True)
    sys.stdin.read()
"""


@contextmanager
def other_job(folder):
    """Yields whether it got the lock."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", _PROGRAM, folder], text=True, **pipes) as job:
        holds = job.stdout.readline() == "held\n"
        assert holds or "Another job" in job.stderr.read()
        yield holds


def is_locked(folder):
    with other_job(folder) as holds:
        return not holds
