"""The sinks' settings and base classes, and the two plain sinks: `metrics.jsonl` and the console.

`metrics.jsonl` has one line for each step, in order, and W&B's history is replayed from it. A late
value is appended as a line of its own, so that a kill cannot damage earlier lines. It is merged
into its step's line when the attempt ends, or else when the next one begins.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics.rollbacks import Rollback
from scale_bema.text import printable

RESERVED = ("step", "attempt", "wall_time")
"""The keys of a row that are not tags."""

_MAX_BACKLOG_BYTES = 64 * 2**20
_CONSOLE_WIDTH = 100
# The console shows these with a unit, which is shorter than their tags.
_CONSOLE_FORMATS = {
    "perf/tokens_per_second": "{:,.0f} tok/s",
    "perf/peak_memory_gib": "{:.1f} GiB",
    "perf/mfu": "MFU {:.0%}",
}
# These are of little use while watching a run. The other sinks have them.
_NOT_ON_CONSOLE = ("bema/alpha", "bema/beta", "bema/seconds", "perf/tflops_per_rank")


@dataclass
class MetricsConfig:
    """Where metrics go besides `metrics.jsonl`, which is always written."""

    console_every: int = 10
    """Print every this many steps, and also the first step and each evaluation. 0: never."""

    tensorboard: bool = True
    """Write event files into the run's `tensorboard/`."""

    wandb_project: str | None = None
    """Log to this Weights & Biases project, or to `team/project`. W&B is off without it."""

    wandb_entity: str | None = None
    """The W&B team or user. Default: W&B's own."""

    wandb_name: str | None = None
    """The run's name in W&B. Default: $WANDB_NAME, or else the name of the run's folder."""

    wandb_mode: Literal["online", "offline"] | None = None
    """`offline` writes files for `wandb sync`. Default: $WANDB_MODE, or else online."""

    wandb_save_code: bool | None = None
    """Upload the code snapshot and its diffs to W&B. Default: W&B's `save_code`, or else no."""

    def __post_init__(self) -> None:
        if self.console_every < 0:
            raise InputError(f"console_every must be 0 or more, not {self.console_every}.")
        if self.wandb_mode not in (None, "online", "offline"):
            raise InputError(f"wandb_mode must be online or offline, not {self.wandb_mode!r}.")
        for name in ("wandb_entity", "wandb_name", "wandb_mode", "wandb_save_code"):
            if getattr(self, name) and not self.wandb_project:
                raise InputError(f"{name} is set, but W&B stays off without a wandb_project.")
        team = (self.wandb_project or "").rpartition("/")[0]
        if team and self.wandb_entity and team != self.wandb_entity:
            raise InputError(
                f"wandb_project names the team {team!r}, and wandb_entity {self.wandb_entity!r}."
            )


class Sink:
    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        """`step` may be an earlier one. A tag's latest value for a step is the one that counts."""
        raise NotImplementedError

    def flush(self) -> None:
        """Put what was written on disk, if the sink has a file."""

    def close(self) -> None:
        """Release the sink's file or connection, if it has one."""


class FileSink(Sink):
    """A log that survives a kill and a full disk.

    Writes are unbuffered. The bytes that a failed write left over wait in a backlog, and are
    retried with the next write, so a half-written record is always completed.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._backlog = bytearray()
        self._open()

    def reopen_if_changed(self) -> bool:
        """Reopen if another logger of this process changed the file. Returns whether it had."""
        with contextlib.suppress(OSError):  # The folder may have been moved.
            status, stale = self.path.stat(), self._descriptor
            if not self._backlog and (status.st_ino, status.st_size) != (self._inode, self._end):
                self._open()
                os.close(stale)
                return True
        return False

    def append(self, data: bytes, *, replacing: int = 0) -> None:
        """Add `data`, in place of the last `replacing` bytes."""
        if len(self._backlog) >= _MAX_BACKLOG_BYTES:
            self._drain()  # Raises while the disk is still full, which drops `data`.
            if replacing:  # `data` would amend a record that was dropped.
                return
        # The bytes to replace may still be in the backlog, in whole or in part.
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


class JsonlSink(FileSink):
    def __init__(self, folder: Path, attempt: int, last_row: Mapping[str, Any]) -> None:
        super().__init__(folder / file_names.METRICS)
        self._attempt = attempt
        self._last_row = dict(last_row)

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        if self.reopen_if_changed():
            self._last_row = {}
        if step == self._last_row.get("step") and self._last_row.keys().isdisjoint(values):
            self._last_row |= values
            # Add the tags to the last line, by overwriting its closing brace.
            self.append(f", {json.dumps(values)[1:]}\n".encode(), replacing=len("}\n"))
            return
        self._last_row = {"step": step, "attempt": self._attempt, "wall_time": wall_time, **values}
        self.append(_line(self._last_row))


class ConsoleSink(Sink):
    """Prints the first step, every evaluation, and every `every` steps."""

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
        for tag, value in values.items():
            if tag in _NOT_ON_CONSOLE:
                continue
            if tag in _CONSOLE_FORMATS:
                cell = _CONSOLE_FORMATS[tag].format(value)
            else:
                number = f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
                cell = printable(f"{tag.removeprefix('train/')} {number}")
            if not lines or len(f"{lines[-1]} | {cell}") > _CONSOLE_WIDTH:
                lines.append(f"step {step}")
            lines[-1] += f" | {cell}"
        for line in lines:
            self._echo(line)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a `metrics.jsonl` in the file's order, without any that a kill has cut off."""
    if path.is_file():
        with path.open("rb") as lines:
            yield from filter(None, map(parse_row, lines))


def read_all_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Like `read_rows`, but only the last line may be cut off.

    For checks and dumps: a check must not pass because rows were skipped.
    """
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if row := parse_row(line):
                yield row
            elif line.endswith(b"\n") and not line.isspace():
                raise InputError(f'Line {number} of {path} is not like {{"step": 1, "tag": 0.5}}.')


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
                # A line that a kill cut off is set aside. Other bad lines stay for the user to fix.
                set_aside = not line.endswith(b"\n") or rollback == Rollback(0)
                (abandoned if set_aside else unreadable).append(whole_line)
            elif row["step"] in lines:  # A late line joins the first line of its step.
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
    # Abandoned lines are kept: they show how a run diverged, and the rollback may be a mistake.
    if any(abandoned):
        archive = folder / file_names.ABANDONED / f"before-attempt-{next_attempt}.jsonl"
        archive.parent.mkdir(exist_ok=True)
        with archive.open("ab") as stream:
            stream.writelines(abandoned)
    rewrite(path, [*unreadable, *(lines[step] for step in sorted(lines))])


def rewrite(path: Path, records: Iterable[bytes]) -> None:
    """Replace a log if it differs, so that a kill or a crash leaves the old or the new one."""
    if (content := b"".join(records)) == path.read_bytes():
        return
    with atomic_write(path) as partial, partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _line(row: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _line_of_tags(row: Mapping[str, Any], tags: set[str]) -> bytes:
    part = {key: value for key, value in row.items() if key in RESERVED or key in tags}
    return _line(part) if tags else b""
