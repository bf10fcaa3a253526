"""Finds the points that restarts have abandoned, in event files that any program wrote.

An event file names neither its job nor its launch, so both are inferred. A *segment* is what one
process logged between two restarts. A new segment *cuts* an older one's curves, which abandons
their points from some step on, if it begins with a restart marker or if it repeats their points by
the rules of `rollbacks.py`. Each function below states one rule.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scale_bema.errors import InputError
from scale_bema.metrics.rollbacks import has_all_main_curves, main_curves, rollback_step

POINT = np.dtype([("tag", "i4"), ("step", "i8"), ("value", "f8"), ("time", "f8"), ("fate", "i1")])
MARKER = -1
"""The `tag` of a restart marker, as `SummaryWriter(purge_step=...)` writes one."""
KEPT, SUPERSEDED, PURGED = range(3)
"""A point's `fate`: SUPERSEDED if repeated steps abandoned it, and PURGED if a marker did."""

_NO_STEP = 2**62
_AMBIGUOUS_POINTS = 6


class Segment:
    def __init__(self, path: Path, points: np.ndarray) -> None:
        self.path = path
        self.start, self.end = points["time"][[0, -1]]
        self.marker = int(points[0]["step"]) if points[0]["tag"] == MARKER else None
        self.curves = {tag: points[indices] for tag, indices in _indices_by_tag(points).items()}
        self.lengths = {tag: len(curve) for tag, curve in self.curves.items()}
        self.main = main_curves(self.lengths)

    def steps(self, tag: int) -> np.ndarray:
        return self.curves[tag]["step"]


def split_at_restarts(path: Path, points: np.ndarray) -> list[Segment]:
    """`points` are those of one process, in the order of their times."""
    parts = np.split(points, list(_restart_indices(points)))
    return [Segment(path, part) for part in parts if len(part)]


def mark_abandoned(segments: Sequence[Segment]) -> None:
    """Set the `fate` of every point. The segments are given oldest first."""
    lengths: Counter[int] = Counter()
    for number, new in enumerate(segments):
        followed = []
        for old in segments[:number]:
            if old.curves and _follows(new, old):
                followed.append(old)
            else:
                _refuse_parallel_runs(old, new)
        if new.marker is not None and new.curves:
            _cut_at_marker(new, new.marker, followed)
        elif new.marker is not None:
            _cut_at_bare_marker(new, new.marker, followed, is_last=new is segments[-1])
        _cut_repeated_curves(new, followed, whole_run=has_all_main_curves(new.curves, lengths))
        lengths.update(new.lengths)


def _indices_by_tag(points: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(points["tag"], kind="stable")
    tags, starts = np.unique(points["tag"][order], return_index=True)
    pairs = zip(tags.tolist(), np.split(order, starts)[1:], strict=True)
    return {tag: indices for tag, indices in pairs if tag != MARKER}


def _restart_indices(points: np.ndarray) -> Iterator[int]:
    """A process restarts at a marker, and where a curve's step drops back and stays low."""
    # A drop is a pair: the index of the point, and that of the same tag's previous point.
    drops = [(index, index) for index in np.flatnonzero(points["tag"] == MARKER)]
    rises = np.zeros(len(points), bool)
    for indices in _indices_by_tag(points).values():
        steps = points["step"][indices]
        rises[indices[1:]] = np.diff(steps) > 0
        # A drop to a new step in the middle of the curve is a late evaluation.
        is_new = np.isin(np.arange(len(steps)), np.unique(steps, return_index=True)[1])
        old_or_lowest = ~is_new | (steps == np.minimum.accumulate(steps))
        before, step, after = steps[:-2], steps[1:-1], steps[2:]
        found = old_or_lowest[1:-1] & (step < before) & (step <= after) & (after <= before)
        drops += zip(indices[1:-1][found], indices[:-2][found], strict=True)
    last_restart = 0
    for index, previous in sorted(drops):
        if previous < last_restart:  # Another tag has already shown this restart.
            continue
        # Tags that are too rare to show the drop may have been logged first in the same step.
        step = points["step"][index]
        while index > previous and points["step"][index - 1] == step and not rises[index - 1]:
            index -= 1
        last_restart = int(index)
        yield last_restart


def _follows(new: Segment, old: Segment) -> bool:
    """`new` follows `old` if `old` had ended, or if `new` resumes the same job and ends later.

    The second case is a replaced job that is slow to die, or whose node's clock is ahead. Any other
    segments that overlap in time are ranks or different jobs.
    """
    if old.end <= new.start:
        return True
    resumes = any(_resumes(new, old, tag) for tag in old.main & new.curves.keys())
    return resumes and old.end < new.end and _is_same_job(old, new)


def _resumes(new: Segment, old: Segment, tag: int) -> bool:
    """A curve resumes if it begins past the old one's second point, and otherwise starts over."""
    return new.steps(tag)[0] > old.steps(tag)[:2].max()


def _is_same_job(a: Segment, b: Segment) -> bool:
    """Two segments are of one job if each logs more than half of the other's main curves."""
    shared = a.curves.keys() & b.curves.keys()
    return all(2 * len(main & shared) > len(main) for main in (a.main, b.main))


def _refuse_parallel_runs(a: Segment, b: Segment) -> None:
    """Two folders in which one job logs different values at the same time are different runs."""
    if a.path.parent == b.path.parent or not _is_same_job(a, b):
        return
    for tag in a.main & b.curves.keys():
        _, in_a, in_b = np.intersect1d(a.steps(tag), b.steps(tag), return_indices=True)
        values = a.curves[tag]["value"][in_a], b.curves[tag]["value"][in_b]
        if len(in_a) > 1 and not np.array_equal(*values, equal_nan=True):
            raise InputError(
                f"{a.path.parent} and {b.path.parent} hold different runs: they logged the same "
                f"tags at the same time, with different values. Dump each alone."
            )


def _cut_at_marker(new: Segment, step: int, followed: Sequence[Segment]) -> None:
    """Cut at a marker's step, as counted by the shared curve that restarts nearest to that step."""
    for old in followed:
        if shared := old.curves.keys() & new.curves.keys():
            tag = min(shared, key=lambda tag: (abs(new.steps(tag)[0] - step), -old.lengths[tag]))
            _cut(old, new, tag, step, PURGED)


def _cut_at_bare_marker(
    new: Segment, step: int, followed: Sequence[Segment], *, is_last: bool
) -> None:
    """A marker with no scalar after it restarts the only job that has reached its step."""
    if step <= 1:  # A start from scratch in another folder is a new job.
        followed = [old for old in followed if old.path.parent == new.path.parent]
    reached = [old for old in followed if any(old.steps(tag).max() >= step for tag in old.curves)]
    if all(_is_same_job(old, reached[0]) for old in reached):
        for old in reached:
            # Main curves that end at a higher step count something else, such as samples.
            tag = min(old.main, key=lambda tag: (old.steps(tag)[-1], -old.lengths[tag]))
            _cut(old, new, tag, step, PURGED)
    elif is_last:  # Otherwise a later segment shows which job it was.
        raise InputError(
            f"{new.path} restarts one of several jobs at step {step}, and has no scalar "
            f"that tells which. Dump again once it has logged, or move it away."
        )


def _cut_repeated_curves(new: Segment, followed: Sequence[Segment], *, whole_run: bool) -> None:
    """Cut each old curve from where `new` repeats it, by the rules of `rollbacks.py`."""
    cuts = {}
    for tag in new.curves:
        olds = [old for old in followed if tag in old.curves]
        if not olds:
            continue
        points, steps = np.concatenate([old.curves[tag] for old in olds]), new.steps(tag)
        kept = np.unique(points["step"][points["fate"] == KEPT])
        until_first_drop = np.logical_and.accumulate(np.diff(steps, prepend=0) >= 0)
        rising = np.unique(steps[until_first_drop])
        is_main = whole_run and tag in new.main
        if (step := rollback_step(kept, rising, is_main=is_main)) is not None:
            # Most tags have the same steps, and cutting along one of those is enough.
            cuts[step, kept[-1], len(olds)] = tag, olds
        elif is_main:
            _refuse_interleaved(kept, rising, olds[-1].path, new.path)
    for (step, *_), (tag, olds) in cuts.items():
        for old in olds:
            _cut(old, new, tag, step, SUPERSEDED)


def _refuse_interleaved(old: np.ndarray, new: np.ndarray, old_path: Path, new_path: Path) -> None:
    """Raise if many new points lie between a main curve's old ones: their meaning is unclear."""
    within = (new > old.min(initial=_NO_STEP)) & (new < old.max(initial=0))
    if within.sum() >= _AMBIGUOUS_POINTS:
        raise InputError(
            f"{new_path} logs among the steps of {old_path}, so it may be another "
            f"run, a restart without a marker or a late evaluation. Dump each alone."
        )


def _cut(old: Segment, new: Segment, reference: int, step: int, fate: int) -> None:
    """Abandon what `old` logged from the moment when its curve `reference` reached `step`."""
    whole_run = not new.curves or has_all_main_curves(new.curves, old.lengths)
    resumes = fate == PURGED or _resumes(new, old, reference)
    reached_at = old.curves[reference]["time"][old.steps(reference) >= step].min(initial=np.inf)
    for tag, curve in old.curves.items():
        steps, logged_later = curve["step"], curve["time"] >= reached_at
        runs_ahead, lags = _compare_axes(curve, old.curves[reference])
        # A curve whose steps lag behind the reference's may hold late evaluations. But if the
        # reference starts over, it may be a monitor that counts seconds, behind which all lag.
        same_axis = not runs_ahead and (resumes or not lags)
        if tag == reference or (whole_run and same_axis):
            abandoned = steps >= step
        elif tag in new.curves:
            # This curve may count samples, so cut it at its own first new step.
            abandoned = steps >= new.steps(tag)[new.steps(tag) >= step].min(initial=_NO_STEP)
        else:
            # This curve has no new points, so only their times show which old ones to abandon.
            abandoned = (whole_run and resumes) & (steps >= step) & logged_later
        if whole_run and resumes and tag in new.curves:
            # This curve may count epochs, which are below `step`. Cut from the first repeated one.
            again = np.isin(steps, new.steps(tag)) & logged_later
            abandoned |= steps >= steps[again].min(initial=_NO_STEP)
        curve["fate"][abandoned] = np.maximum(curve["fate"][abandoned], fate)


def _compare_axes(curve: np.ndarray, reference: np.ndarray) -> tuple[bool, bool]:
    """Whether `curve` is ever ahead of the reference's next step, and ever behind its last one."""
    steps, times = reference["step"], reference["time"]
    past_the_end = steps[-1] + np.diff(steps, prepend=0).max()
    bounds = np.concatenate([[0], steps, [past_the_end]])
    next_step = bounds[np.searchsorted(times, curve["time"], "right") + 1]
    last_step = bounds[np.searchsorted(times, curve["time"], "left")]
    return bool((curve["step"] > next_step).any()), bool((curve["step"] < last_step).any())
