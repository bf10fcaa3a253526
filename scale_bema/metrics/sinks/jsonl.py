"""`metrics.jsonl`: one line for each step, in order. W&B's history is replayed from it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.metrics.sinks.file import FileSink

RESERVED = ("step", "attempt", "wall_time")


class JsonlSink(FileSink):
    def __init__(self, folder: Path, attempt: int, last_step: int | None) -> None:
        super().__init__(folder / file_names.METRICS)
        self._attempt = attempt
        self._last_step = last_step

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        if step == self._last_step:
            # More tags for the last line take the place of its closing brace.
            self.append(f", {json.dumps(values)[1:]}\n".encode(), replacing=len("}\n"))
            return
        self._last_step = step
        row = {"step": step, "attempt": self._attempt, "wall_time": wall_time, **values}
        self.append(f"{json.dumps(row)}\n".encode())


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The file's whole lines. A kill may have left a part of one."""
    return (row for row, _ in _rows_with_ends(path))


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int else None


def values_of(row: Mapping[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in row.items() if tag not in RESERVED}


def truncate_rows(folder: Path, first_abandoned: int, attempt: int) -> dict[str, Any] | None:
    """Move the lines from step `first_abandoned` on to `abandoned/`. Gives the last that stays."""
    path = folder / file_names.METRICS
    if not path.is_file():
        return None
    last, keep = None, 0
    for row, end in _rows_with_ends(path):
        if row["step"] >= first_abandoned:
            break
        last, keep = row, end
    with path.open("r+b") as file:
        file.seek(keep)
        # Kept, because they show how a run diverged, and a restart may have been a mistake.
        if abandoned := file.read().lstrip():
            archive = folder / file_names.ABANDONED / f"before-attempt-{attempt}.jsonl"
            archive.parent.mkdir(exist_ok=True)
            with archive.open("ab") as stream:
                stream.write(abandoned)
        # Adding tags to the last line needs it to end in "}\n". An editor may have changed that.
        file.seek(keep)
        file.write(b"\n" if last else b"")
        file.truncate()
    return last


def were_abandoned(folder: Path, steps: range) -> bool:
    """Whether an earlier resume set aside any of these steps."""
    paths = (folder / file_names.ABANDONED).glob("*.jsonl") if steps else ()
    return any(row["step"] in steps for path in paths for row in read_rows(path))


def _rows_with_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, and the offset just past its closing brace."""
    if not path.is_file():
        return
    start = 0
    with path.open("rb") as lines:
        for line in lines:
            if row := parse_row(line):
                yield row, start + len(line.rstrip())
            start += len(line)
