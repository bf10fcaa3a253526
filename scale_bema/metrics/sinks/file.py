"""The base of the sinks that write a file: a log that survives a kill and a full disk."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from scale_bema.files import atomic_write
from scale_bema.metrics.sinks import Sink

MAX_BACKLOG_BYTES = 64 * 2**20


class FileSink(Sink):
    """Writes without buffering. What a failed write left over is retried with the next one.

    Writing goes on at the byte where it stopped, so half a record is always completed.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._backlog = bytearray()
        self._open()

    def follow_file(self) -> bool:
        """Go to the file's end if another logger of this process has changed it. True if so."""
        with contextlib.suppress(OSError):  # Such as a folder that was moved.
            status, stale = self.path.stat(), self._descriptor
            if not self._backlog and (status.st_ino, status.st_size) != (self._inode, self._end):
                self._open()
                os.close(stale)
                return True
        return False

    def append(self, data: bytes, *, replacing: int = 0) -> None:
        """Add `data`, in place of the last `replacing` bytes."""
        if len(self._backlog) >= MAX_BACKLOG_BYTES:
            self._drain()  # Raises while the disk is still full, which drops `data`.
            if replacing:  # It would amend a record that was dropped.
                return
        waiting = min(replacing, len(self._backlog))
        del self._backlog[len(self._backlog) - waiting :]
        self._end -= replacing - waiting
        self._backlog += data
        self._drain()

    def flush(self) -> None:
        """Sync to disk, so that the data survives a crash of the machine."""
        self._drain()
        os.fsync(self._descriptor)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            os.close(self._descriptor)

    def _open(self) -> None:
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        status = os.fstat(self._descriptor)
        self._inode, self._end = status.st_ino, status.st_size

    def _drain(self) -> None:
        while self._backlog:
            written = os.pwrite(self._descriptor, self._backlog, self._end)
            self._end += written
            del self._backlog[:written]


def rewrite(path: Path, records: Iterable[bytes]) -> None:
    """Replace a log if it differs, so that a kill or a crash leaves the old or the new one."""
    if (content := b"".join(records)) == path.read_bytes():
        return
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
