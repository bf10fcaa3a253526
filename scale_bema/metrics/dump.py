"""Writes merged curves as JSON, or as a TensorBoard folder with nothing else in it."""

import contextlib
import heapq
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics.event_logs import Writer, find_event_files, find_writers, read_scalars
from scale_bema.metrics.rollbacks import are_main_curves, first_superseded, frequent_tags
from scale_bema.metrics.tensorboard import scalars_record, version_record

# JOINED metrics.tfevents.restarts:
# A later attempt that logs a tag again supersedes that tag's earlier points from that step on.
#
# An event file does not name its job or its launch. So a writer is a later attempt if it comes after
# another, and has a restart marker or goes over that one's curves again.

SUPERSEDED, PURGED = 1, 2
"""The fate of a point that an attempt abandons, without a marker and with one."""
_TOO_MANY_FOR_AN_EVALUATION = 6


def supersede(writers: Sequence[Writer]) -> None:
    """Set the fate of each point. The writers are given oldest first."""
    lengths: Counter[int] = Counter()
    for number, new in enumerate(writers):
        earlier = [old for old in writers[:number] if old.curves and _comes_after(new, old)]
        for other in writers[:number]:
            if other.folder != new.folder and other not in earlier:
                _refuse_two_runs(other, new)
        if new.marker is not None:
            _apply_marker(new, new.marker, earlier, is_last=new is writers[-1])
        _apply_repeats(new, earlier, main=are_main_curves(new.curves, lengths))
        lengths.update(new.lengths)


def _comes_after(new: Writer, old: Writer) -> bool:
    """Writers that overlap in time are ranks or different jobs, unless one takes over.

    A replaced job may take a while to die, and its node's clock may be ahead.
    """
    takes_over = old.end < new.end and _same_job(old, new)
    shared = frequent_tags(old.lengths) & new.curves.keys()
    return old.end <= new.start or (takes_over and any(_resumes(new, old, t) for t in shared))


def _resumes(new: Writer, old: Writer, tag: int) -> bool:
    """Otherwise the curve starts over, as a monitor's does whose steps are seconds."""
    return new.steps(tag)[0] > old.steps(tag)[:2].max()


def _same_job(a: Writer, b: Writer) -> bool:
    """They share most of their frequent tags, and not just one such as `epoch`."""
    shared = a.curves.keys() & b.curves.keys()
    frequent = frequent_tags(a.lengths), frequent_tags(b.lengths)
    return all(2 * len(tags & shared) > len(tags) for tags in frequent)


def _refuse_two_runs(a: Writer, b: Writer) -> None:
    for tag in frequent_tags(a.lengths) & b.curves.keys() if _same_job(a, b) else ():
        _, in_a, in_b = np.intersect1d(a.steps(tag), b.steps(tag), return_indices=True)
        values = a.curves[tag]["value"][in_a], b.curves[tag]["value"][in_b]
        if len(in_a) > 1 and not np.array_equal(*values, equal_nan=True):
            raise InputError(
                f"{a.folder} and {b.folder} hold different runs: they logged the same tags at the "
                f"same time, with different values. Dump each alone."
            )


def _apply_marker(new: Writer, step: int, earlier: Sequence[Writer], *, is_last: bool) -> None:
    if not new.curves:  # No tag tells its job. One that starts from scratch elsewhere is new.
        earlier = [old for old in earlier if step > 1 or old.folder == new.folder]
        earlier = [old for old in earlier if any(old.steps(t).max() >= step for t in old.curves)]
        if not all(_same_job(old, earlier[0]) for old in earlier):
            if is_last:
                raise InputError(
                    f"{new.path} restarts one of several jobs at step {step}, and has no scalar "
                    f"that tells which. Dump again once it has logged, or move it away."
                )
            return
    for old in earlier:
        # The marker counts the steps of the curve that goes on nearest to it, or else the lowest.
        steps = {tag: old.steps(tag)[-1] for tag in frequent_tags(old.lengths) if not new.curves}
        steps |= {t: abs(new.steps(t)[0] - step) for t in old.curves.keys() & new.curves.keys()}
        if steps:
            tag = min(steps, key=lambda tag: (steps[tag], -old.lengths[tag]))
            _abandon(old, new, tag, step, PURGED)


def _apply_repeats(new: Writer, earlier: Sequence[Writer], *, main: bool) -> None:
    cuts = {}  # Most tags have the same steps, and one of those is enough.
    main_tags = frequent_tags(new.lengths) if main else set()
    for tag in new.curves:
        if olds := [old for old in earlier if tag in old.curves]:
            points, steps = np.concatenate([old.curves[tag] for old in olds]), new.steps(tag)
            standing = np.unique(points["step"][points["fate"] == 0])
            rising = np.unique(steps[np.logical_and.accumulate(np.diff(steps, prepend=0) >= 0)])
            if (cut := first_superseded(standing, rising, main=tag in main_tags)) is not None:
                cuts[cut, standing[-1], len(olds)] = tag, olds
            elif tag in main_tags and _are_interleaved(standing, rising):
                raise InputError(
                    f"{new.path} logs among the steps of {olds[-1].path}, so it may be another "
                    f"run, a restart without a marker or a late evaluation. Dump each alone."
                )
    for (cut, *_), (tag, olds) in cuts.items():
        for old in olds:
            _abandon(old, new, tag, cut, SUPERSEDED)


def _are_interleaved(old: np.ndarray, new: np.ndarray) -> bool:
    among = (new > old.min(initial=2**62)) & (new < old.max(initial=0))
    return among.sum() >= _TOO_MANY_FOR_AN_EVALUATION


def _abandon(old: Writer, new: Writer, clock: int, cut: int, fate: int) -> None:
    """`new` takes up the curve `clock` at step `cut`, and each other tag at its own next step.

    If it is the same job, the rest of what `old` logged for those steps goes too. A tag that ran
    ahead of the clock counts something else, such as samples, so `cut` says nothing of it.
    """
    same_job = not new.curves or are_main_curves(new.curves, old.lengths)
    resumes = fate == PURGED or _resumes(new, old, clock)
    times, steps = old.curves[clock]["time"], old.steps(clock)
    bounds = np.concatenate([[0], steps, [steps[-1] + np.diff(steps, prepend=0).max()]])
    passed_cut = times[steps >= cut].min(initial=np.inf)
    for tag, curve in old.curves.items():
        ahead = curve["step"] > bounds[np.searchsorted(times, curve["time"], "right") + 1]
        behind = curve["step"] < bounds[np.searchsorted(times, curve["time"], "left")]
        counts_steps = not ahead.any() and (resumes or not behind.any())
        if tag == clock or (same_job and counts_steps):
            gone = curve["step"] >= cut
        elif tag in new.curves:  # What `new` logs before `cut` is a late evaluation.
            gone = curve["step"] >= new.steps(tag)[new.steps(tag) >= cut].min(initial=2**62)
        else:
            gone = (same_job and resumes) & (curve["step"] >= cut) & (curve["time"] >= passed_cut)
        if same_job and resumes and tag in new.curves:  # Its steps may count epochs.
            again = np.isin(curve["step"], new.steps(tag)) & (curve["time"] >= passed_cut)
            gone |= curve["step"] >= curve["step"][again].min(initial=2**62)
        curve["fate"][gone] = np.maximum(curve["fate"][gone], fate)


# JOINED metrics.tfevents.merge:
# Merges the event files under a folder into one value for each tag and step.

_CONFLICTS_SHOWN = 5


@dataclass
class MergedLogs:
    files: list[Path]
    warnings: list[str]
    tags: set[str]
    """Of all kinds, not only of scalars."""
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    """Sorted by tag, and each one's points by step."""
    abandoned: int = 0
    """Points that a later attempt supersedes."""
    conflicts: int = 0
    """Pairs of tag and step with different values, of which no marker dropped any."""
    examples: list[str] = field(default_factory=list)
    """The first few conflicts, in words."""


def merge_logs(log_dir: Path) -> MergedLogs:
    paths, warnings = find_event_files(log_dir)
    tag_numbers: dict[str, int] = {}
    files = [read_scalars(path, tag_numbers) for path in paths]
    warnings += [problem for file in files for problem in file.problems]
    merged = MergedLogs(paths, warnings, {name for file in files for name in file.names})
    if not tag_numbers:
        merged.warnings.append(f"The logs under {log_dir} hold no scalar.")
    writers = find_writers(files)
    supersede(writers)
    for name, tag in sorted(tag_numbers.items()):
        _merge_curve(merged, name, [(w.path, w.curves[tag]) for w in writers if tag in w.curves])
    return merged


def _merge_curve(merged: MergedLogs, name: str, parts: list[tuple[Path, np.ndarray]]) -> None:
    points = np.concatenate([points for _, points in parts])
    source = np.repeat(np.arange(len(parts)), [len(points) for _, points in parts])
    merged.abandoned += int(np.count_nonzero(points["fate"]))
    # Between points of equal time, the writer that began later wins: the sort is stable.
    order = np.lexsort((points["time"], points["step"]))
    order = order[points["fate"][order] != PURGED]
    points, source = points[order], source[order]

    step, value = points["step"], points["value"]
    same = np.isclose(value[:-1], value[1:], rtol=0, atol=0, equal_nan=True)
    changes = np.flatnonzero((step[:-1] == step[1:]) & ~same)
    changes = changes[np.unique(step[changes], return_index=True)[1]]
    merged.conflicts += len(changes)
    for place in changes[: _CONFLICTS_SHOWN - len(merged.examples)]:
        old, new = (f"{value[i]:.9g} in {parts[source[i]][0]}" for i in (place, place + 1))
        merged.examples.append(f"{name} at step {step[place]}: {old}, then {new}")

    if len(standing := points[points["fate"] == 0]):
        merged.curves[name] = standing[np.append(np.diff(standing["step"]) != 0, True)]


# JOINED metrics.tfevents.dump:
# Writes merged curves as JSON, or as a TensorBoard folder with nothing else in it.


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
