"""Where the logger writes: metrics.jsonl, TensorBoard, W&B and the console."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.files import atomic_write
from scale_bema.metrics.rollbacks import Rollback
from scale_bema.text import printable

# JOINED metrics.sinks:
# Where the logger writes: metrics.jsonl, TensorBoard, W&B and the console.


class Sink:
    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        """A late value comes after later steps. If its tag has that step already, it counts."""
        raise NotImplementedError

    def flush(self) -> None:
        """Put what was written on disk, if the sink has a file."""

    def close(self) -> None:
        """Release the sink's file or connection, if it has one."""


# JOINED metrics.sinks.file:
# The base of the sinks that write a file: a log that survives a kill and a full disk.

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


# JOINED metrics.sinks.jsonl:
# `metrics.jsonl`: one line for each step, in order. W&B's history is replayed from it.
#
# Late values are appended as a line of their own, which a kill cannot turn into damage. They move
# to their step's line when the attempt ends, or else when the next one begins.

RESERVED = ("step", "attempt", "wall_time")


class JsonlSink(FileSink):
    def __init__(self, folder: Path, attempt: int, last_row: Mapping[str, Any]) -> None:
        super().__init__(folder / file_names.METRICS)
        self._attempt = attempt
        self._last_row = dict(last_row)

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        if self.follow_file():
            self._last_row = {}
        if step == self._last_row.get("step") and self._last_row.keys().isdisjoint(values):
            self._last_row |= values
            # More tags for the last line take the place of its closing brace.
            self.append(f", {json.dumps(values)[1:]}\n".encode(), replacing=len("}\n"))
            return
        self._last_row = {"step": step, "attempt": self._attempt, "wall_time": wall_time, **values}
        self.append(_line(self._last_row))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The file's whole lines, late ones where they stand. A kill may have left a part of one."""
    if path.is_file():
        with path.open("rb") as lines:
            yield from filter(None, map(parse_row, lines))


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int else None


def values_of(row: Mapping[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in row.items() if tag not in RESERVED}


def tidy_rows(folder: Path, next_attempt: int, rollback: Rollback | None = None) -> None:
    """Leave one line for each step. What is replaced or abandoned moves to `abandoned/`."""
    path = folder / file_names.METRICS
    if not path.is_file():
        return
    lines: dict[int, bytes] = {}
    unreadable: list[bytes] = []
    abandoned: list[bytes] = []
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            # Adding tags to the last line needs it to end in "}\n". An editor may change that.
            whole_line = line.rstrip() + b"\n"
            if (row := parse_row(line)) is None:
                starts_over = rollback == Rollback(0)
                (abandoned if starts_over or line[-1:] != b"\n" else unreadable).append(whole_line)
            elif row["step"] in lines:
                earlier = json.loads(lines[row["step"]])
                changed = {tag for tag in values_of(row) if earlier.get(tag, row[tag]) != row[tag]}
                abandoned.append(_line_of_tags(earlier, changed))
                lines[row["step"]] = _line(earlier | values_of(row))
            else:
                lines[row["step"]] = whole_line
    for step in sorted(lines):
        if rollback and step >= rollback.step:
            row = json.loads(lines[step])
            tags = {tag for tag in values_of(row) if rollback.abandons(tag, step)}
            abandoned.append(_line_of_tags(row, tags))
            lines[step] = _line_of_tags(row, row.keys() - RESERVED - tags)
    # Kept, because they show how a run diverged, and going back may have been a mistake.
    if any(abandoned):
        archive = folder / file_names.ABANDONED / f"before-attempt-{next_attempt}.jsonl"
        archive.parent.mkdir(exist_ok=True)
        with archive.open("ab") as stream:
            stream.writelines(abandoned)
    rewrite(path, [*unreadable, *(lines[step] for step in sorted(lines))])


def were_abandoned(folder: Path, steps: range) -> bool:
    """Whether an earlier resume set aside any of these steps."""
    paths = (folder / file_names.ABANDONED).glob("*.jsonl") if steps else ()
    return any(row["step"] in steps for path in paths for row in read_rows(path))


def _line(row: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _line_of_tags(row: Mapping[str, Any], tags: set[str]) -> bytes:
    part = {key: value for key, value in row.items() if key in RESERVED or key in tags}
    return _line(part) if tags else b""


# JOINED metrics.sinks.console:
# A line of metrics for the terminal, now and then.

WIDTH = 100

# A unit says what these are in less room than their tags do.
_UNITS = {
    "perf/tokens_per_second": "{:,.0f} tok/s",
    "perf/peak_memory_gib": "{:.1f} GiB",
    "perf/mfu": "MFU {:.0%}",
}
# Of little use while watching a run. The other sinks have them.
_HIDDEN_TAGS = ("bema/alpha", "bema/beta", "bema/seconds", "perf/tflops_per_rank")


class ConsoleSink(Sink):
    def __init__(self, every: int, echo: Callable[[str], None]) -> None:
        self._every = every
        self._echo = echo
        self._started = False

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        evaluated = any(tag.startswith("eval/") for tag in values)
        if self._started and step % self._every and not evaluated:
            return
        self._started = True
        lines: list[str] = []
        for cell in (_cell(tag, value) for tag, value in values.items() if tag not in _HIDDEN_TAGS):
            if not lines or len(f"{lines[-1]} | {cell}") > WIDTH:
                lines.append(f"step {step}")
            lines[-1] += f" | {cell}"
        for line in lines:
            self._echo(line)


def _cell(tag: str, value: float) -> str:
    if tag in _UNITS:
        return _UNITS[tag].format(value)
    number = f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return printable(f"{tag.removeprefix('train/')} {number}")
