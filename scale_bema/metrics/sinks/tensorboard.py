"""The run's `tensorboard/`: one event file for each attempt.

A restart marker alone does not clean a curve: TensorBoard's server keeps an abandoned point until
a new one replaces it. So abandoned points are also cut from the files. The marker is for readers
that have already loaded them.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from scale_bema import file_names
from scale_bema.metrics.rollbacks import Rollback
from scale_bema.metrics.sinks.file import FileSink, rewrite
from scale_bema.metrics.tfevents import events

_SUFFIX = "scale_bema"
_BEYOND_ANY_STEP = 2**62


class TensorBoardSink(FileSink):
    def __init__(self, folder: Path, attempt: int, rollback: Rollback | None, after: float) -> None:
        # Readers order files by name and events by time, and this node's clock may be behind
        # that of the node which ran the last attempt.
        self._time = max(time.time(), math.nextafter(after, math.inf))
        name = f"events.out.tfevents.{int(self._time):010d}.{attempt:06d}.{_SUFFIX}"
        super().__init__(folder / file_names.TENSORBOARD / name)
        # Also when nothing is abandoned, because one reader ignores the first marker it meets.
        step = rollback.step if rollback and rollback.tags is None else _BEYOND_ANY_STEP
        self.append(events.version_record(self._time) + events.restart_record(step, self._time))

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self.follow_file()
        self._time = max(self._time, wall_time)
        self.append(events.scalars_record(step, values, self._time))


def tidy_events(folder: Path, rollback: Rollback | None = None) -> float:
    """Leave in our own files one point for each tag and step. Gives the last event's time.

    Late points move to their place, even in an earlier file: TensorBoard takes a step that goes
    back for a restart, and would hide the tag's later points.
    """
    paths = sorted((folder / file_names.TENSORBOARD).glob(f"events.out.tfevents.*.{_SUFFIX}"))
    contents: dict[Path, list[bytes]] = {path: [] for path in paths}
    last_steps = dict.fromkeys(paths, -1)
    summaries = defaultdict(list)
    latest = 0.0
    for path in paths:
        for event in (reader := events.EventReader(path, check_data=False)):
            record, latest = reader.record, max(latest, event.wall_time)
            if not event.HasField("summary"):
                contents[path].append(record)
                continue
            if rollback and event.step >= rollback.step:
                record = events.without_tags(record, rollback.tags or _tags(record))
            if record:
                summaries[event.step].append(record)
                last_steps[path] = max(last_steps[path], event.step)
    for step in sorted(summaries):
        path = next(path for path in paths if last_steps[path] >= step)
        contents[path] += _latest_values(summaries[step])
    for path in paths:  # Oldest first, so that a kill doubles a moved point and does not lose it.
        rewrite(path, contents[path])
    return latest


def _latest_values(records: list[bytes]) -> list[bytes]:
    if len(records) == 1:
        return records
    kept, later_tags = [], set[str]()
    for record in reversed(records):
        kept.append(events.without_tags(record, later_tags))
        later_tags |= _tags(record)
    return kept[::-1]


def _tags(record: bytes) -> set[str]:
    return {value.tag for value in events.parse_record(record).summary.value}
