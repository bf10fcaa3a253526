"""Writes merged curves as JSON, or as a TensorBoard folder with nothing else in it."""

import contextlib
import heapq
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics.tfevents.events import scalars_record, version_record
from scale_bema.metrics.tfevents.merge import Curve

_POINTS_PER_WRITE = 50_000


def write_json(curves: Mapping[str, Curve], path: Path) -> None:
    """`{tag: {"step": value}}`, as `json.dump(..., indent=2)` would, without holding it all."""
    with _open_output(path) as file:
        file.write(b"{")
        for index, (tag, curve) in enumerate(curves.items()):
            file.write(f"{',' if index else ''}\n  {json.dumps(tag)}: {{".encode())
            for start in range(0, len(curve.steps), _POINTS_PER_WRITE):
                part = slice(start, start + _POINTS_PER_WRITE)
                pairs = zip(curve.steps[part].tolist(), curve.values[part].tolist(), strict=True)
                lines = json.dumps(dict(pairs), separators=(",\n    ", ": "))[1:-1]
                file.write(f"{',' if start else ''}\n    {lines}".encode())
            file.write(b"\n  }")
        file.write(b"\n}\n")


def write_tensorboard(curves: Mapping[str, Curve], folder: Path) -> None:
    """One event file in the order of steps. Each point keeps the time at which it was logged."""
    start = min((float(curve.times.min()) for curve in curves.values()), default=0.0)
    points = heapq.merge(*(_points(tag, curve) for tag, curve in curves.items()))
    with _open_output(folder / f"events.out.tfevents.{start:010.0f}.merged") as file:
        file.write(version_record(start))
        for (step, time), group in itertools.groupby(points, key=lambda point: point[:2]):
            file.write(scalars_record(step, {tag: value for _, _, tag, value in group}, time))


def _points(tag: str, curve: Curve) -> Iterator[tuple[int, float, str, float]]:
    for step, time, value in zip(curve.steps, curve.times, curve.values, strict=True):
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
