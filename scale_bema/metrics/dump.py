"""`scale-bema metrics dump`: merges any program's event files into one value for each tag and step.

It finds the files, reads their scalars, drops what restarts abandoned, and writes the rest as JSON
or as a clean TensorBoard folder.
"""

import contextlib
import heapq
import itertools
import json
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.util.tensor_util import make_ndarray

from scale_bema.errors import InputError
from scale_bema.file_names import METRICS
from scale_bema.files import atomic_write
from scale_bema.metrics.event_restarts import (
    KEPT,
    MARKER,
    POINT,
    PURGED,
    Segment,
    mark_abandoned,
    split_at_restarts,
)
from scale_bema.metrics.log_history import TRAINER_STATE, find_trainer_state, read_history
from scale_bema.metrics.sinks import read_all_rows, values_of
from scale_bema.metrics.tensorboard import EventReader, is_restart, scalars_record, version_record
from scale_bema.provenance.manifest import MANIFEST

_CONFLICTS_SHOWN = 5


@dataclass
class MergedLogs:
    files: list[Path]
    warnings: list[str]
    tags: set[str]
    """All tags, including those of images, histograms and text."""
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    """For each tag, in alphabetical order, an array of `POINT` sorted by step."""
    abandoned: int = 0
    """The number of points that restarts dropped."""
    conflicts: int = 0
    """How often a tag has different values for one step, with no restart marker between them."""
    examples: list[str] = field(default_factory=list)
    """The first few conflicts, in words."""


def merge_logs(log_dir: Path) -> MergedLogs:
    paths, warnings = _find_log_files(log_dir)
    tag_numbers: dict[str, int] = {}
    files = [_LogFile(path, tag_numbers) for path in paths]
    warnings += [problem for file in files for problem in file.problems]
    if not tag_numbers:
        warnings.append(f"The logs under {log_dir} hold no scalar.")

    segments = []
    for path, parts in _points_by_writer(files).items():
        points = np.concatenate(parts)
        segments += split_at_restarts(path, points[np.argsort(points["time"], kind="stable")])
    segments.sort(key=lambda segment: (segment.start, segment.path))
    mark_abandoned(segments)

    merged = MergedLogs(paths, warnings, {tag for file in files for tag in file.tags})
    for name, tag in sorted(tag_numbers.items()):
        _merge_curve(merged, name, tag, [segment for segment in segments if tag in segment.curves])
    return merged


def write_json(curves: Mapping[str, np.ndarray], path: Path) -> None:
    """`{tag: {"step": value}}`, as `json.dump(..., indent=2)` would, but one tag at a time."""
    with _open_output(path) as file:
        file.write(b"{")
        for index, (tag, curve) in enumerate(curves.items()):
            points = dict(curve[["step", "value"]].tolist())
            lines = json.dumps(points, separators=(",\n    ", ": "))[1:-1]
            comma = "," if index else ""
            file.write(f"{comma}\n  {json.dumps(tag)}: {{\n    {lines}\n  }}".encode())
        file.write(b"\n}\n")


def write_tensorboard(curves: Mapping[str, np.ndarray], folder: Path) -> None:
    """One event file in the order of steps. Each point keeps the time at which it was logged."""

    def points_of(tag: str) -> Iterator[tuple[int, float, str, float]]:
        for step, time, value in curves[tag][["step", "time", "value"]]:
            yield int(step), float(time), tag, float(value)

    start = min((float(curve["time"].min()) for curve in curves.values()), default=0.0)
    points = heapq.merge(*map(points_of, curves))
    with _open_output(folder / f"events.out.tfevents.{start:010.0f}.merged") as file:
        file.write(version_record(start))
        for (step, time), group in itertools.groupby(points, key=lambda point: point[:2]):
            file.write(scalars_record(step, {tag: value for _, _, tag, value in group}, time))


def _find_log_files(log_dir: Path) -> tuple[list[Path], list[str]]:
    """Each event file once, or else one JSON log; and a warning for each unreadable folder."""
    if not os.path.exists(log_dir):  # noqa: PTH110 (Path.exists raises on too long a name)
        raise InputError(f"{log_dir} does not exist. It must be a local folder or event file.")
    if log_dir.is_file():
        return [log_dir], []
    files: dict[Path, Path] = {}
    visited: set[Path] = set()  # Links may form a loop.
    errors: list[OSError] = []
    for top, subfolders, names in os.walk(log_dir, onerror=errors.append, followlinks=True):
        folder = Path(top)
        visited.add(folder.resolve())
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if (folder / name).resolve() not in visited
            # A code snapshot holds the project's files, whose logs are not this run's.
            if not os.path.exists(folder / name / MANIFEST)  # noqa: PTH110 (it may be unreadable)
        ]
        for name in sorted(names):
            # rsync and macOS leave hidden files beside the real one, and the profiler a stub.
            is_stray = name.startswith(".") or name.endswith(".profile-empty")
            if "tfevents" in name and not is_stray and (path := folder / name).is_file():
                files.setdefault(path.resolve(), path)
    warnings = [f"{error.filename} cannot be read: {error.strerror}" for error in errors]
    if files:
        return list(files.values()), warnings
    if (log_dir / METRICS).is_file():
        return [log_dir / METRICS], warnings
    if state := find_trainer_state(log_dir):
        return [state], warnings
    raise InputError(
        f"There is no TensorBoard event file (*tfevents*) under {log_dir}, no {METRICS} and "
        f"no {TRAINER_STATE}."
    )


class _LogFile:
    """The scalars and restart markers of one file, in the order in which they were written."""

    def __init__(self, path: Path, tag_numbers: dict[str, int]) -> None:
        """All files share `tag_numbers`. This file's new tags are added to it."""
        self.path = path
        self.problems: list[str] = []
        self.tags: set[str] = set()  # Those of images, histograms and text too.
        self.created = 0.0
        # The host and the process id in `events.out.tfevents.TIME.HOST.PID.COUNTER`.
        self.process = path.name.split(".")[4:-1]
        is_json = path.suffix.lower() in (".json", ".jsonl")
        read = self._read_history if is_json else self._read_events
        points = (
            (MARKER if tag is None else tag_numbers.setdefault(tag, len(tag_numbers)), *rest, KEPT)
            for tag, *rest in read()
        )
        self.points = np.fromiter(points, POINT)
        # Keep the times rising in the file's order, even if the clock was set back.
        self.points["time"] = np.maximum.accumulate(self.points["time"])

    def _read_events(self) -> Iterator[tuple[str | None, int, float, float]]:
        plugins: dict[str, str] = {}
        reader = EventReader(self.path)
        try:
            for event in reader:
                self.created = self.created or event.wall_time
                if is_restart(event):
                    yield None, event.step, 0.0, event.wall_time
                for entry in event.summary.value:
                    self.tags.add(entry.tag)
                    if (number := _scalar(entry, plugins)) is not None:
                        yield entry.tag, event.step, number, event.wall_time
        except OSError as error:
            reader.problems.append(f"cannot be read: {error.strerror}")
        self.problems = [f"{self.path} {problem}" for problem in reader.problems]

    def _read_history(self) -> Iterator[tuple[str | None, int, float, float]]:
        """A `metrics.jsonl` or a Trainer's state. Neither keeps points that a restart abandoned."""
        if self.path.suffix.lower() == ".jsonl":
            history = [(row["step"], _numbers_in(row)) for row in read_all_rows(self.path)]
        else:
            history = read_history(self.path)
        time = self.path.stat().st_mtime  # A Trainer's state has no times of its own.
        for step, values in history:
            self.tags.update(values)
            yield from ((tag, step, value, time) for tag, value in values.items())


def _numbers_in(row: Mapping[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in values_of(row).items() if isinstance(value, int | float)}


def _scalar(entry: Any, plugins: dict[str, str]) -> float | None:
    """The number in a summary's entry, which newer writers store as a tensor of one element."""
    if entry.HasField("simple_value"):
        return entry.simple_value
    if not entry.HasField("tensor"):
        return None
    # A writer may name the plugin only in a tag's first event.
    if plugin := entry.metadata.plugin_data.plugin_name:
        plugins[entry.tag] = plugin
    tensor = entry.tensor
    elements = math.prod(dim.size for dim in tensor.tensor_shape.dim)
    if plugins.get(entry.tag, "scalars") != "scalars" or elements != 1:
        return None
    if len(tensor.float_val) == 1:
        return tensor.float_val[0]
    try:
        if tensor.dtype == types_pb2.DT_BFLOAT16:  # TensorBoard needs TensorFlow to decode it.
            upper_half = tensor.tensor_content or struct.pack("<H", tensor.half_val[0])
            return struct.unpack("<f", b"\0\0" + upper_half)[0]
        element = make_ndarray(tensor).item()
    except (TypeError, ValueError, LookupError, struct.error):
        return None
    return float(element) if isinstance(element, int | float) else None


def _points_by_writer(files: Sequence[_LogFile]) -> dict[Path, list[np.ndarray]]:
    """The points of each `SummaryWriter`, keyed by its main file.

    `add_scalars` writes each series to a file with one tag, in a folder `TAG_SERIES` beside the
    main file. Those points count as the main file's, since its restarts apply to them too.
    """
    parts = {file.path: [file.points] for file in files}
    for series in (file for file in files if len(file.tags) == 1):
        prefix = f"{min(series.tags).replace('/', '_')}_"
        folders = {above.parent for above in series.path.parents if above.name.startswith(prefix)}
        writers = [f for f in files if f.path.parent in folders and f.created <= series.created]
        if writers:
            writer = max(writers, key=lambda f: (f.process == series.process, f.created))
            parts.setdefault(writer.path, []).extend(parts.pop(series.path))
    return parts


def _merge_curve(merged: MergedLogs, name: str, tag: int, segments: Sequence[Segment]) -> None:
    """Add to `merged` the latest value of each step that is kept, and count the conflicts."""
    points = np.concatenate([segment.curves[tag] for segment in segments])
    source = np.repeat(np.arange(len(segments)), [segment.lengths[tag] for segment in segments])
    merged.abandoned += int(np.count_nonzero(points["fate"] != KEPT))
    # Between points of equal time, the segment that began later wins: the sort is stable.
    order = np.lexsort((points["time"], points["step"]))
    order = order[points["fate"][order] != PURGED]
    points, source = points[order], source[order]

    step, value = points["step"], points["value"]
    same = np.isclose(value[:-1], value[1:], rtol=0, atol=0, equal_nan=True)
    conflicts = np.flatnonzero((step[:-1] == step[1:]) & ~same)
    conflicts = conflicts[np.unique(step[conflicts], return_index=True)[1]]
    merged.conflicts += len(conflicts)
    for place in conflicts[: _CONFLICTS_SHOWN - len(merged.examples)]:
        old, new = (f"{value[i]:.9g} in {segments[source[i]].path}" for i in (place, place + 1))
        merged.examples.append(f"{name} at step {step[place]}: {old}, then {new}")

    if len(kept := points[points["fate"] == KEPT]):
        is_last_of_step = np.append(np.diff(kept["step"]) != 0, True)
        merged.curves[name] = kept[is_last_of_step]


@contextlib.contextmanager
def _open_output(path: Path) -> Iterator[BinaryIO]:
    try:
        with atomic_write(path) as partial, partial.open("wb") as file:
            yield file
    except BrokenPipeError:  # The path is /dev/stdout, and its reader has left.
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
