"""The run's `tensorboard/`: one event file for each attempt.

A restart marker alone does not clean a curve: TensorBoard's server keeps an abandoned point until
a new one replaces it. So abandoned points are also cut from the files. The marker is for readers
that have already loaded them.
"""

import itertools
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from scale_bema import file_names
from scale_bema.metrics.sinks.file import FileSink, rewrite
from scale_bema.metrics.tfevents import events

_SUFFIX = "scale_bema"


class TensorBoardSink(FileSink):
    def __init__(self, folder: Path, attempt: int, first_abandoned: int, after: float) -> None:
        # Readers order files by name and events by time, and this node's clock may be behind
        # that of the node which ran the last attempt.
        self._time = max(time.time(), math.nextafter(after, math.inf))
        name = f"events.out.tfevents.{int(self._time):010d}.{attempt:06d}.{_SUFFIX}"
        super().__init__(folder / file_names.TENSORBOARD / name)
        # Also at the first start, because one of the readers ignores the first marker it meets.
        marker = events.restart_record(first_abandoned, self._time)
        self.append(events.version_record(self._time) + marker)
        self._last_step, self._in_order = 0, True

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self._time = max(self._time, wall_time)
        self._in_order &= step >= self._last_step
        self._last_step = step
        self.append(events.scalars_record(step, values, self._time))

    def close(self) -> None:
        super().close()
        if not self._in_order:
            _sort_events(self.path)


def truncate_events(folder: Path, first_abandoned: int) -> float:
    """Cut our own files before step `first_abandoned`. Gives the time of their last event."""
    latest = 0.0
    for path in (folder / file_names.TENSORBOARD).glob(f"events.out.tfevents.*.{_SUFFIX}"):
        _sort_events(path)
        reader = events.EventReader(path, check_data=False)
        keep = 0
        for event in reader:
            if event.HasField("summary") and event.step >= first_abandoned:
                break
            keep, latest = reader.end, max(latest, event.wall_time)
        if keep < path.stat().st_size:
            os.truncate(path, keep)
    return latest


def _sort_events(path: Path) -> None:
    """Put late points in their place: TensorBoard takes a step that goes back for a restart."""
    reader = events.EventReader(path, check_data=False)
    records, start = [], 0
    for event in reader:
        records.append((event.step if event.HasField("summary") else -1, start, reader.end))
        start = reader.end
    if any(a > b for a, b in itertools.pairwise(records)):
        content = path.read_bytes()
        rewrite(path, (content[start:end] for _, start, end in sorted(records)))
