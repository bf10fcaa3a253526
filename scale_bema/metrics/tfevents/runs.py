"""Tells attempts of one run from different runs, among the folders of a log directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scale_bema.metrics.tfevents.scalars import RESTART, EventFile


@dataclass
class _Span:
    """What a folder holds, or a run of several."""

    folder: Path
    start: float
    end: float
    first_step: dict[int, int]
    points: dict[int, int]

    def add(self, other: "_Span") -> None:
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        for tag, step in other.first_step.items():
            self.first_step[tag] = min(step, self.first_step.get(tag, step))
            self.points[tag] = self.points.get(tag, 0) + other.points[tag]


def group_into_runs(files: Sequence[EventFile]) -> tuple[dict[Path, int], list[str]]:
    """A run's number for each folder, and a warning for each run that shares tags with another.

    Folders with no tag in common, such as those of a trainer and its evaluator, are runs of
    their own, and merging them mixes nothing up.
    """
    runs: list[_Span] = []
    numbers: dict[Path, int] = {}
    warnings = []
    for span in sorted(_folder_spans(files), key=lambda span: (span.start, span.folder)):
        related = [n for n, run in enumerate(runs) if not run.points.keys().isdisjoint(span.points)]
        objections = {n: _why_not_resumed(runs[n], span) for n in related}
        if resumed := [n for n in related if objections[n] is None]:
            numbers[span.folder] = resumed[-1]
            runs[resumed[-1]].add(span)
            continue
        if related:
            warnings.append(
                f"{runs[related[-1]].folder} and {span.folder} look like different runs: "
                f"{objections[related[-1]]}. They are blended; dump each alone to keep them apart."
            )
        numbers[span.folder] = len(runs)
        runs.append(span)
    return numbers, warnings


def _why_not_resumed(run: _Span, later: _Span) -> str | None:
    if later.start < run.end:
        return "they logged the same tags at the same time"
    # Each point has a vote, since set-up timings start over at each launch of one run.
    votes = sum(
        count if later.first_step[tag] > run.first_step[tag] else -count
        for tag, count in later.points.items()
        if tag in run.points
    )
    return None if votes > 0 else "the second starts over with the same tags"


def _folder_spans(files: Sequence[EventFile]) -> list[_Span]:
    spans: dict[Path, _Span] = {}
    for file in files:
        is_point = file.tag != RESTART
        tags, index, counts = np.unique(file.tag[is_point], return_inverse=True, return_counts=True)
        first_steps = np.full(len(tags), np.iinfo(np.int64).max)
        np.minimum.at(first_steps, index, file.step[is_point])
        span = _Span(
            file.path.parent,
            start=file.time[0],
            end=file.time[-1],
            first_step=dict(zip(tags.tolist(), first_steps.tolist(), strict=True)),
            points=dict(zip(tags.tolist(), counts.tolist(), strict=True)),
        )
        if span.folder in spans:
            spans[span.folder].add(span)
        else:
            spans[span.folder] = span
    return list(spans.values())
