"""Tells whether files have changed, without reading them."""

import hashlib
import os
import time
from pathlib import Path
from typing import NamedTuple

CLOCK_TICK = 2.0
"""Seconds between two values of the coarsest file system's clock."""


class Stamp(NamedTuple):
    digest: str
    settled: bool
    """False while a file is so new that another write might leave its times as they are."""


def stamp(files: list[Path]) -> Stamp:
    """A program can put a file's size and mtime back after an edit, but not its ctime."""
    facts, settled = [], True
    for path in files:
        with path.open("rb") as file:  # NFS answers a plain `stat` from the client's memory.
            stat = os.fstat(file.fileno())
        facts.append(
            (path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        )
        settled &= abs(time.time() - stat.st_ctime) > CLOCK_TICK
    return Stamp(hashlib.sha256(ascii(facts).encode()).hexdigest()[:32], settled)
