"""Merges the event files under a folder into one value for each tag and step."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from scale_bema.metrics.tfevents.restarts import PURGED, supersede
from scale_bema.metrics.tfevents.scalars import find_event_files, read_scalars
from scale_bema.metrics.tfevents.writers import find_writers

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
