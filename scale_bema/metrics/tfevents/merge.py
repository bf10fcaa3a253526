"""Merges the event files under a folder into one value for each tag and step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from scale_bema.metrics.tfevents.restarts import Writer, apply_restarts
from scale_bema.metrics.tfevents.runs import group_into_runs
from scale_bema.metrics.tfevents.scalars import RESTART, find_event_files, read_scalars

_CONFLICTS_SHOWN = 5


@dataclass(frozen=True)
class Curve:
    """Sorted by step."""

    steps: np.ndarray
    values: np.ndarray
    times: np.ndarray


@dataclass
class MergedLogs:
    files: list[Path]
    warnings: list[str]
    tags: set[str]
    """Of all kinds, not only of scalars."""
    curves: dict[str, Curve] = field(default_factory=dict)
    """Sorted by tag."""
    abandoned: int = 0
    """Points that a later restart discards."""
    conflicts: int = 0
    """Pairs of tag and step that were left with different values. The latest is in the curve."""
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
        return merged
    # Between events of equal time, the file that began later wins.
    files = sorted((f for f in files if len(f.tag)), key=lambda f: (f.time[0], f.path))
    run_of_folder, different_runs = group_into_runs(files)
    merged.warnings += different_runs

    writers = [Writer(file) for file in files]
    runs = defaultdict(list)
    for writer in writers:
        runs[run_of_folder[writer.file.path.parent]].append(writer)
    for run in runs.values():
        merged.warnings += apply_restarts(run)

    events = _Events(writers)
    kept = np.flatnonzero(np.concatenate([writer.kept for writer in writers]))
    kept = kept[np.argsort(events.time[kept], kind="stable")]
    merged.abandoned = int(np.count_nonzero(events.tag != RESTART)) - len(kept)
    _keep_latest(merged, events, kept, list(tag_numbers))
    return merged


class _Events:
    """The columns of all files, end to end. An event is an index into them."""

    def __init__(self, writers: Sequence[Writer]) -> None:
        files = [writer.file for writer in writers]
        self.stale = np.concatenate([writer.stale for writer in writers])
        self.paths = [file.path for file in files]
        self.file = np.repeat(np.arange(len(files), dtype=np.int32), [len(f.tag) for f in files])
        self.tag = np.concatenate([file.tag for file in files])
        self.step = np.concatenate([file.step for file in files])
        self.value = np.concatenate([file.value for file in files])
        self.time = np.concatenate([file.time for file in files])

    def describe(self, event: int) -> str:
        return f"{self.value[event]:.9g} in {self.paths[self.file[event]]}"


def _keep_latest(merged: MergedLogs, events: _Events, points: np.ndarray, names: list[str]) -> None:
    if not len(points):
        return
    # The sort is stable, so the points of one tag and step stay in the order of time.
    points = points[np.lexsort((events.step[points], events.tag[points]))]
    tag, step, value = events.tag[points], events.step[points], events.value[points]
    overwritten = (tag[:-1] == tag[1:]) & (step[:-1] == step[1:])
    same = (value[:-1] == value[1:]) | (np.isnan(value[:-1]) & np.isnan(value[1:]))

    changes = np.flatnonzero(overwritten & ~same)
    _, first_of_each = np.unique(np.cumsum(~overwritten)[changes], return_index=True)
    merged.conflicts = len(first_of_each)
    merged.examples = [
        f"{names[tag[i]]} at step {step[i]}: "
        f"{events.describe(points[i])}, then {events.describe(points[i + 1])}"
        for i in changes[first_of_each[:_CONFLICTS_SHOWN]]
    ]

    latest = points[np.append(~overwritten, True)]
    # Only now, so that a stale point which was logged again with another value is a conflict.
    if len(stale := latest[events.stale[latest]]):
        merged.abandoned += len(stale)
        merged.warnings.append(
            f"A later attempt went back without a restart marker, so {len(stale):,} point(s) among "
            f"its steps are dropped, such as {names[events.tag[stale[0]]]} at step "
            f"{events.step[stale[0]]}: {events.describe(stale[0])}."
        )
        latest = latest[~events.stale[latest]]
    curves = {
        names[events.tag[own[0]]]: Curve(events.step[own], events.value[own], events.time[own])
        for own in np.split(latest, np.flatnonzero(np.diff(events.tag[latest])) + 1)
        if len(own)
    }
    merged.curves = dict(sorted(curves.items()))
