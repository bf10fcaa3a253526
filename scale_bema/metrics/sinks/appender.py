"""A log file that survives a kill and a full disk."""

import os
from pathlib import Path

MAX_BACKLOG_BYTES = 64 * 2**20


class Appender:
    """Hands each write to the system at once, and repeats a failed one with the next.

    Writing goes on at the byte where it stopped, so half a record is always completed.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._end = os.fstat(self._file).st_size
        self._backlog = bytearray()

    def append(self, data: bytes, *, replacing: int = 0) -> None:
        """Add `data`, in place of the last `replacing` bytes."""
        if len(self._backlog) < MAX_BACKLOG_BYTES:
            waiting = min(replacing, len(self._backlog))
            del self._backlog[len(self._backlog) - waiting :]
            self._end -= replacing - waiting
            self._backlog += data
            self._drain()
        else:
            self._drain()
            if not replacing:  # Else it would amend a record that was dropped.
                self.append(data)

    def sync(self) -> None:
        """Make what was written outlast the machine."""
        self._drain()
        os.fsync(self._file)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            os.close(self._file)

    def _drain(self) -> None:
        while self._backlog:
            written = os.pwrite(self._file, self._backlog, self._end)
            self._end += written
            del self._backlog[:written]
