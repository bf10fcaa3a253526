"""Finds the logs of any writer, and reads the scalars and restart markers of each."""

import math
import os
import struct
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.util.tensor_util import make_ndarray

from scale_bema.errors import InputError
from scale_bema.metrics.log_history import TRAINER_STATE, find_trainer_state, read_history
from scale_bema.metrics.tfevents.events import EventReader, is_restart

RESTART = -1
"""In place of a tag's number: a marker that abandons what came before it, from its step on."""


@dataclass(frozen=True)
class EventFile:
    """A file's points and markers as columns, in the order in which they were written."""

    path: Path
    problems: list[str]
    names: set[str]
    """The tags of all kinds: those of images, histograms and text too."""
    tag: np.ndarray
    step: np.ndarray
    value: np.ndarray
    time: np.ndarray
    """Never decreases: within a file the order is known, whatever the clock did."""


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
    if path.suffix.lower() == ".json":
        return _read_trainer_state(path, tag_numbers)
    names: set[str] = set()
    tags, steps, values, times = array("i"), array("q"), array("d"), array("d")
    plugins: dict[str, str] = {}
    latest = 0.0
    reader = EventReader(path)
    try:
        for event in reader:
            points = [(RESTART, 0.0)] if is_restart(event) else []
            for entry in event.summary.value:
                names.add(entry.tag)
                if (number := _scalar(entry, plugins)) is not None:
                    points.append((tag_numbers.setdefault(entry.tag, len(tag_numbers)), number))
            for tag, number in points:
                latest = max(latest, event.wall_time)
                tags.append(tag)
                steps.append(event.step)
                values.append(number)
                times.append(latest)
    except OSError as error:
        reader.problems.append(f"cannot be read: {error.strerror}")
    problems = [f"{path} {problem}" for problem in reader.problems]
    return EventFile(path, problems, names, *map(np.asarray, (tags, steps, values, times)))


def _read_trainer_state(path: Path, tag_numbers: dict[str, int]) -> EventFile:
    points = [(name, step, v) for step, values in read_history(path) for name, v in values.items()]
    tag = np.array([tag_numbers.setdefault(name, len(tag_numbers)) for name, _, _ in points])
    step, value = (np.array([point[column] for point in points]) for column in (1, 2))
    time = np.full(len(points), path.stat().st_mtime)  # The history has no times of its own.
    return EventFile(path, [], {name for name, _, _ in points}, tag, step, value, time)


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
