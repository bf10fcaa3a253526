"""Turns event files into writers: what one process logged between two restarts."""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.util.tensor_util import make_ndarray

from scale_bema.errors import InputError
from scale_bema.metrics.log_history import TRAINER_STATE, find_trainer_state, read_history
from scale_bema.metrics.tensorboard import EventReader, is_restart

# JOINED metrics.tfevents.scalars:
# Finds the logs of any writer, and reads the scalars and restart markers of each.

RESTART = -1
"""In place of a tag's number: a marker that abandons what came before it, from its step on."""


POINT = np.dtype([("tag", "i4"), ("step", "i8"), ("value", "f8"), ("time", "f8"), ("fate", "i1")])
"""`time` never decreases in a file, whatever the clock did. `fate` is 0 while a point stands."""


@dataclass
class EventFile:
    path: Path
    problems: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """The tags of all kinds: those of images, histograms and text too."""
    opened: float = 0.0
    points: np.ndarray = field(init=False)
    """With its markers, in the order in which they were written."""


def find_event_files(log_dir: Path) -> tuple[list[Path], list[str]]:
    """The event files under `log_dir`, each once, and a warning for each unreadable folder.

    Where there is none, a Trainer's state stands in.
    """
    if not os.path.exists(log_dir):  # noqa: PTH110 (Path.exists raises on too long a name)
        raise InputError(f"{log_dir} does not exist. It must be a local folder or event file.")
    if log_dir.is_file():
        return [log_dir], []
    files: dict[Path, Path] = {}
    visited: set[Path] = set()
    errors: list[OSError] = []
    for name, subfolders, names in os.walk(log_dir, onerror=errors.append, followlinks=True):
        folder = Path(name)
        visited.add(folder.resolve())
        subfolders[:] = [
            sub for sub in sorted(subfolders) if (folder / sub).resolve() not in visited
        ]
        for path in (folder / name for name in sorted(names) if _is_event_file(name)):
            if path.is_file():
                files.setdefault(path.resolve(), path)
    warnings = [f"{error.filename} cannot be read: {error.strerror}" for error in errors]
    if files:
        return list(files.values()), warnings
    if state := find_trainer_state(log_dir):
        return [state], warnings
    raise InputError(
        f"There is no TensorBoard event file (*tfevents*) under {log_dir}, and no {TRAINER_STATE}."
    )


def read_scalars(path: Path, tag_numbers: dict[str, int]) -> EventFile:
    """`tag_numbers` is shared between files, and grows by this one's new tags."""
    file = EventFile(path)
    read = _read_trainer_state if path.suffix.lower() == ".json" else _read_events
    points = (
        (RESTART if name is None else tag_numbers.setdefault(name, len(tag_numbers)), *rest, 0)
        for name, *rest in read(file)
    )
    file.points = np.fromiter(points, POINT)
    file.points["time"] = np.maximum.accumulate(file.points["time"])
    return file


def _read_events(file: EventFile) -> Iterator[tuple[str | None, int, float, float]]:
    plugins: dict[str, str] = {}
    reader = EventReader(file.path)
    try:
        for event in reader:
            file.opened = file.opened or event.wall_time
            if is_restart(event):
                yield None, event.step, 0.0, event.wall_time
            for entry in event.summary.value:
                file.names.add(entry.tag)
                if (number := _scalar(entry, plugins)) is not None:
                    yield entry.tag, event.step, number, event.wall_time
    except OSError as error:
        reader.problems.append(f"cannot be read: {error.strerror}")
    file.problems = [f"{file.path} {problem}" for problem in reader.problems]


def _read_trainer_state(file: EventFile) -> Iterator[tuple[str | None, int, float, float]]:
    history = read_history(file.path)
    time = file.path.stat().st_mtime  # The history has no times of its own.
    for step, values in history:
        file.names.update(values)
        yield from ((name, step, value, time) for name, value in values.items())


def _is_event_file(name: str) -> bool:
    # Names with a dot in front are what rsync and macOS leave beside the real file.
    return "tfevents" in name and not name.startswith(".") and not name.endswith(".profile-empty")


def _scalar(entry: Any, plugins: dict[str, str]) -> float | None:
    if entry.HasField("simple_value"):
        return entry.simple_value
    if not entry.HasField("tensor"):
        return None
    # A writer may name the plugin only in a tag's first event.
    if plugin := entry.metadata.plugin_data.plugin_name:
        plugins[entry.tag] = plugin
    return _only_element(entry.tensor) if plugins.get(entry.tag, "scalars") == "scalars" else None


def _only_element(tensor: Any) -> float | None:
    if math.prod(dim.size for dim in tensor.tensor_shape.dim) != 1:
        return None
    if len(tensor.float_val) == 1:
        return tensor.float_val[0]
    try:
        if tensor.dtype == types_pb2.DT_BFLOAT16:  # Which TensorBoard decodes only with TensorFlow.
            upper_half = tensor.tensor_content or struct.pack("<H", tensor.half_val[0])
            return struct.unpack("<f", b"\0\0" + upper_half)[0]
        element = make_ndarray(tensor).item()
    except (TypeError, ValueError, LookupError, struct.error):
        return None
    return float(element) if isinstance(element, int | float) else None


# JOINED metrics.tfevents.writers:
# Turns event files into writers: what one process logged between two restarts.


class Writer:
    def __init__(self, path: Path, points: np.ndarray) -> None:
        self.path, self.folder = path, path.parent
        self.start, self.end = points["time"][[0, -1]]
        self.marker = int(points[0]["step"]) if points[0]["tag"] == RESTART else None
        self.curves = {tag: points[places] for tag, places in _places_by_tag(points).items()}
        self.lengths = {tag: len(curve) for tag, curve in self.curves.items()}

    def steps(self, tag: int) -> np.ndarray:
        return self.curves[tag]["step"]


def find_writers(files: Sequence[EventFile]) -> list[Writer]:
    """Oldest first."""
    writers = []
    for path, parts in _with_their_series(files).items():
        points = np.concatenate(parts)
        points = points[np.argsort(points["time"], kind="stable")]
        writers += [Writer(path, p) for p in np.split(points, [*_restarts(points)]) if len(p)]
    return sorted(writers, key=lambda writer: (writer.start, writer.path))


def _places_by_tag(points: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(points["tag"], kind="stable")
    tags, starts = np.unique(points["tag"][order], return_index=True)
    places = zip(tags.tolist(), np.split(order, starts)[1:], strict=True)
    return {tag: own for tag, own in places if tag != RESTART}


def _restarts(points: np.ndarray) -> Iterator[int]:
    """The places of markers, and where a curve goes back and then over its steps again."""
    turns = [(place, place) for place in np.flatnonzero(points["tag"] == RESTART)]
    rises = np.zeros(len(points), bool)
    for places in _places_by_tag(points).values():
        steps = points["step"][places]
        rises[places[1:]] = np.diff(steps) > 0
        is_new = np.isin(np.arange(len(steps)), np.unique(steps, return_index=True)[1])
        goes_back = ~is_new | (steps == np.minimum.accumulate(steps))
        before, step, after = steps[:-2], steps[1:-1], steps[2:]
        found = goes_back[1:-1] & (step < before) & (step <= after) & (after <= before)
        turns += zip(places[1:-1][found], places[:-2][found], strict=True)
    latest = 0
    for place, previous in sorted(turns):
        if previous >= latest:  # The other tags go back in the same restart.
            step = points["step"][place]
            while place > previous and points["step"][place - 1] == step and not rises[place - 1]:
                place -= 1  # A rare tag may come first in its step.
            yield (latest := int(place))


def _with_their_series(files: Sequence[EventFile]) -> dict[Path, list[np.ndarray]]:
    """`add_scalars` writes each series to a folder `TAG_SERIES` beside its writer's own file."""
    parts = {file.path: [file.points] for file in files}
    for series in (file for file in files if len(file.names) == 1):
        prefix = f"{min(series.names).replace('/', '_')}_"
        homes = {above.parent for above in series.path.parents if above.name.startswith(prefix)}
        if owners := [f for f in files if f.path.parent in homes and f.opened <= series.opened]:
            owner = max(owners, key=lambda f: (_process(f) == _process(series), f.opened))
            parts.setdefault(owner.path, []).extend(parts.pop(series.path))
    return parts


def _process(file: EventFile) -> list[str]:
    """The host and the process id in `events.out.tfevents.TIME.HOST.PID.COUNTER`."""
    return file.path.name.split(".")[4:-1]
