"""Making a file once, among all the processes and jobs that see its folder."""

import fcntl
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from scale_bema.data.cache.checked_file import CheckedFile, Damaged, Writer

T = TypeVar("T")
POLL_SECONDS = 0.1


def read_or_make(
    path: Path, write: Callable[[Writer], None], read: Callable[[CheckedFile], T]
) -> T:
    """What `read` finds in the file. One that is missing or damaged is made first."""
    if (found := read_if_intact(path, read)) is not None:
        return found
    while not make(path, write):
        time.sleep(POLL_SECONDS)
    return read(CheckedFile(path))


def read_if_intact(path: Path, read: Callable[[CheckedFile], T]) -> T | None:
    try:
        return read(CheckedFile(path))
    except FileNotFoundError:
        return None
    except Damaged as damage:
        damage.discard()
        return None


def make(path: Path, write: Callable[[Writer], None]) -> bool:
    """See that the file exists. Returns False at once if another process is making it."""
    if path.exists():
        return True
    lock = path.with_name(f"{path.name}.lock")
    with try_lock(lock) as mine:
        if not mine:
            return False
        # Listing the folder also makes an NFS client forget that `path` was missing.
        for left_by_a_kill in path.parent.glob(f"{path.name}.*.partial"):
            left_by_a_kill.unlink(missing_ok=True)
        if not path.exists():
            _write_whole(path, write)
        lock.unlink(missing_ok=True)
    return True


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether the lock was free. The kernel drops it if this process dies."""
    with path.open("a") as file:
        mine = False
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mine = True
        yield mine


def _write_whole(path: Path, write: Callable[[Writer], None]) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            writer = Writer(file, path.name)
            write(writer)
            writer.finish()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
