"""Turns event files into writers: what one process logged between two restarts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scale_bema.metrics.tfevents.scalars import RESTART, EventFile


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
