"""`metrics.jsonl`: one line for each step, in order. W&B's history is replayed from it.

Late values are appended as a line of their own, which a kill cannot turn into damage. They move
to their step's line when the attempt ends, or else when the next one begins.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.metrics.rollbacks import Rollback
from scale_bema.metrics.sinks.file import FileSink, rewrite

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
