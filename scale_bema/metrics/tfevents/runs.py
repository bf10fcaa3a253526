"""Tells attempts of one run from different runs, among the folders of a log directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scale_bema.metrics.tfevents.scalars import RESTART, EventFile


@dataclass
class _Summary:
    """The time span of a folder or a run, and each tag's first step and number of points."""

    folder: Path
    start: float
    end: float
    first_step: dict[int, int]
    points: dict[int, int]
    resume_step: int
    """That of the restart marker with which it begins, or 0."""

    def add(self, other: "_Summary") -> None:
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        for tag, step in other.first_step.items():
            self.first_step[tag] = min(step, self.first_step.get(tag, step))
            self.points[tag] = self.points.get(tag, 0) + other.points[tag]


def group_into_runs(files: Sequence[EventFile]) -> tuple[dict[Path, int], list[str]]:
    """A run's number for each folder, and a warning for each run that shares tags with another.

    Folders with no tag in common, such as those of a trainer and its evaluator, are runs of
    their own, and merging them mixes nothing up.
    """
    runs: list[_Summary] = []
    numbers: dict[Path, int] = {}
    warnings = []
    for span in sorted(_summarise_folders(files), key=lambda span: (span.start, span.folder)):
        related = [n for n, run in enumerate(runs) if not run.points.keys().isdisjoint(span.points)]
        # A restart that has logged nothing yet.
        if not span.points and span.resume_step > 1 and len(runs) == 1:
            numbers[span.folder] = 0
            continue
        reasons = {n: _why_not_resumed(runs[n], span) for n in related}
        if resumed := [n for n in related if reasons[n] is None]:
            numbers[span.folder] = resumed[-1]
            runs[resumed[-1]].add(span)
            runs[resumed[-1]].resume_step = span.resume_step
            continue
        if related:
            warnings.append(
                f"{runs[related[-1]].folder} and {span.folder} look like different runs: "
                f"{reasons[related[-1]]}. They are blended; dump each alone to keep them apart."
            )
        numbers[span.folder] = len(runs)
        runs.append(span)
    return numbers, warnings


def _why_not_resumed(run: _Summary, later: _Summary) -> str | None:
    # A marker past the first step says so itself, even where two nodes' clocks disagree.
    if later.resume_step > max(run.resume_step, 1) and later.end > run.end:
        return None
    if later.start < run.end:
        return "they logged the same tags at the same time"
    # A majority of the points decides, since a few tags, such as set-up times, always start over.
    votes = sum(
        count if later.first_step[tag] > run.first_step[tag] else -count
        for tag, count in later.points.items()
        if tag in run.points
    )
    return None if votes > 0 else "the second starts over with the same tags"


def _summarise_folders(files: Sequence[EventFile]) -> list[_Summary]:
    spans: dict[Path, _Summary] = {}
    for file in files:
        is_point = file.tag != RESTART
        tags, index, counts = np.unique(file.tag[is_point], return_inverse=True, return_counts=True)
        first_steps = np.full(len(tags), np.iinfo(np.int64).max)
        np.minimum.at(first_steps, index, file.step[is_point])
        first_step = dict(zip(tags.tolist(), first_steps.tolist(), strict=True))
        points = dict(zip(tags.tolist(), counts.tolist(), strict=True))
        start, end = file.time[0], file.time[-1]
        resume_step = 0 if is_point[0] else int(file.step[0])
        span = _Summary(file.path.parent, start, end, first_step, points, resume_step)
        if spans.setdefault(span.folder, span) is not span:
            spans[span.folder].add(span)
    return list(spans.values())
