"""`metrics.jsonl`: one line for each step, in order. W&B's history is replayed from it.

Late values are appended as a line of their own, which a kill cannot turn into damage. They move
to their step's line when the launch ends, or else when the next one begins.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.metrics.sinks.file import FileSink, rewrite

RESERVED = ("step", "attempt", "wall_time")


class JsonlSink(FileSink):
    def __init__(self, folder: Path, attempt: int, last_step: int | None) -> None:
        super().__init__(folder / file_names.METRICS)
        self._attempt = attempt
        self._last_step = last_step
        self._in_order = True

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        if step == self._last_step:
            # More tags for the last line take the place of its closing brace.
            self.append(f", {json.dumps(values)[1:]}\n".encode(), replacing=len("}\n"))
            return
        self._in_order &= step >= (self._last_step or 0)
        self._last_step = step
        row = {"step": step, "attempt": self._attempt, "wall_time": wall_time, **values}
        self.append(f"{json.dumps(row)}\n".encode())

    def close(self) -> None:
        super().close()
        if not self._in_order:
            sort_rows(self.path)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The file's whole lines, late ones where they stand. A kill may have left a part of one."""
    return (row for row, _ in _rows_with_ends(path))


def parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int else None


def values_of(row: Mapping[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in row.items() if tag not in RESERVED}


def sort_rows(path: Path) -> None:
    """Join each late line to the line of its step."""
    if all(a["step"] < b["step"] for a, b in itertools.pairwise(read_rows(path))):
        return
    lines: dict[int, bytes] = {}
    damaged = []
    with path.open("rb") as file:
        for line in file:
            if row := parse_row(line):
                if earlier := lines.get(row["step"]):
                    row = json.loads(earlier) | values_of(row)
                lines[row["step"]] = f"{json.dumps(row)}\n".encode()
            else:
                damaged.append(line)
    rewrite(path, [*(lines[step] for step in sorted(lines)), *damaged])


def truncate_rows(folder: Path, first_abandoned: int, attempt: int) -> None:
    """Move the lines from step `first_abandoned` on to `abandoned/`."""
    path = folder / file_names.METRICS
    if not path.is_file():
        return
    sort_rows(path)
    keep = 0
    for row, end in _rows_with_ends(path):
        if row["step"] >= first_abandoned:
            break
        keep = end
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
        file.write(b"\n" if keep else b"")
        file.truncate()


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
