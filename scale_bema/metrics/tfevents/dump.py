"""Writes merged curves as JSON, or as a TensorBoard folder with nothing else in it."""

import contextlib
import heapq
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics.tfevents.events import scalars_record, version_record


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
    start = min((float(curve["time"].min()) for curve in curves.values()), default=0.0)
    points = heapq.merge(*(_points(tag, curve) for tag, curve in curves.items()))
    with _open_output(folder / f"events.out.tfevents.{start:010.0f}.merged") as file:
        file.write(version_record(start))
        for (step, time), group in itertools.groupby(points, key=lambda point: point[:2]):
            file.write(scalars_record(step, {tag: value for _, _, tag, value in group}, time))


def _points(tag: str, curve: np.ndarray) -> Iterator[tuple[int, float, str, float]]:
    for step, time, value in curve[["step", "time", "value"]]:
        yield int(step), float(time), tag, float(value)


@contextlib.contextmanager
def _open_output(path: Path) -> Iterator[BinaryIO]:
    """An atomic write, whose failure is an `InputError`."""
    try:
        with atomic_write(path) as partial, partial.open("wb") as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
