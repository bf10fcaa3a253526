"""Reads and writes TensorBoard's event files. The run's `tensorboard/` has one for each attempt.

A restart marker alone does not clean a curve: TensorBoard's server keeps an abandoned point until
a new one replaces it. So abandoned points are also cut from the files. The marker is still
written, for readers that have already loaded those points.
"""

import functools
import math
import os
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from scale_bema import file_names
from scale_bema.metrics.rollbacks import Rollback
from scale_bema.metrics.sinks import FileSink, rewrite

_SUFFIX = "scale_bema"
_BEYOND_ANY_STEP = 2**62

_HEADER = struct.Struct("<QI")  # The data's length, and the checksum of that length.
_FOOTER = struct.Struct("<I")  # The data's checksum.
# The checksum is slow, being computed in Python. Longer records than this hold images, histograms
# or graphs, and are checked only if they hold a scalar too.
_ALWAYS_CHECKED_BYTES = 4096


class TensorBoardSink(FileSink):
    def __init__(self, folder: Path, attempt: int, rollback: Rollback | None, after: float) -> None:
        # Readers order files by name and events by time, and this node's clock may be behind
        # that of the node which ran the last attempt.
        self._time = max(time.time(), math.nextafter(after, math.inf))
        name = f"events.out.tfevents.{int(self._time):010d}.{attempt:06d}.{_SUFFIX}"
        super().__init__(folder / file_names.TENSORBOARD / name)
        # Every file gets a marker, because one of TensorBoard's readers ignores the first it meets.
        step = rollback.step if rollback and rollback.tags is None else _BEYOND_ANY_STEP
        marker = Event(wall_time=self._time, step=step, session_log={"status": SessionLog.START})
        self.append(version_record(self._time) + _record(marker))

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self.reopen_if_changed()
        self._time = max(self._time, wall_time)
        self.append(scalars_record(step, values, self._time))


def tidy_events(folder: Path, rollback: Rollback | None = None) -> float:
    """Leave in our own files one point for each tag and step. Returns the last event's time.

    Late points move to their place, even in an earlier file: TensorBoard takes a step that goes
    back for a restart, and would hide the tag's later points.
    """
    paths = sorted((folder / file_names.TENSORBOARD).glob(f"events.out.tfevents.*.{_SUFFIX}"))
    contents: dict[Path, list[bytes]] = {path: [] for path in paths}
    last_steps = dict.fromkeys(paths, -1)
    summaries: defaultdict[int, list[bytes]] = defaultdict(list)
    latest = 0.0
    for path in paths:
        for event in (reader := EventReader(path, check_data=False)):
            record, latest = reader.record, max(latest, event.wall_time)
            if not event.HasField("summary"):
                contents[path].append(record)
                continue
            if rollback and event.step >= rollback.step:
                record = _without_tags(record, rollback.tags) if rollback.tags else b""
            if record:
                summaries[event.step].append(record)
                last_steps[path] = max(last_steps[path], event.step)
    for step in sorted(summaries):
        path = next(path for path in paths if last_steps[path] >= step)
        contents[path] += _latest_values(summaries[step])
    for path in paths:  # Oldest first, so that a kill doubles a moved point and does not lose it.
        rewrite(path, contents[path])
    return latest


class EventReader:
    """Yields a file's intact events. Afterwards, `problems` describes any damage.

    TensorBoard's own reader stops silently at a damaged record, and does not give a record's bytes.
    """

    def __init__(self, path: Path, *, check_data: bool = True) -> None:
        self.path = path
        self.record = b""
        """The record that was read last, as it is in the file."""
        self.problems: list[str] = []
        self._check_data = check_data

    def __iter__(self) -> Iterator[Any]:
        damaged = 0
        for data, checksum in self._records():
            try:
                event = Event.FromString(data)
            except DecodeError:
                event = None
            if event is None or (self._must_check(data, event) and masked_crc32c(data) != checksum):
                damaged += 1
            else:
                yield event
        if damaged:
            self.problems.append(f"has {damaged:,} damaged record(s), which are left out")

    def _must_check(self, data: bytes, event: Any) -> bool:
        return self._check_data and (
            len(data) <= _ALWAYS_CHECKED_BYTES
            or any(value.ByteSize() <= _ALWAYS_CHECKED_BYTES for value in event.summary.value)
        )

    def _records(self) -> Iterator[tuple[bytes, int]]:
        offset = 0
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, checksum = _HEADER.unpack(header)
                if checksum != _length_checksum(length):
                    self.problems.append(f"cannot be read past byte {offset:,} of {size:,}")
                    return
                rest = length + _FOOTER.size
                if offset + _HEADER.size + rest > size or len(body := file.read(rest)) < rest:
                    break
                self.record = header + body
                offset += len(self.record)
                yield body[:length], _FOOTER.unpack_from(body, length)[0]
        if offset < size:
            self.problems.append(f"is cut off at byte {offset:,}; the records before it are read")


def version_record(wall_time: float) -> bytes:
    """Starts each file. Readers honour restart markers from version 2 on."""
    return _record(Event(wall_time=wall_time, file_version="brain.Event:2"))


def scalars_record(step: int, values: Mapping[str, float], wall_time: float) -> bytes:
    event = Event(wall_time=wall_time, step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return _record(event)


def is_restart(event: Any) -> bool:
    return event.HasField("session_log") and event.session_log.status == SessionLog.START


def _latest_values(records: list[bytes]) -> list[bytes]:
    """The records of one step, with each tag only in the last record that has it."""
    if len(records) == 1:
        return records
    kept, later_tags = [], set[str]()
    for record in reversed(records):
        kept.append(_without_tags(record, later_tags))
        later_tags.update(value.tag for value in _event(record).summary.value)
    return kept[::-1]


def _without_tags(record: bytes, tags: Collection[str]) -> bytes:
    """The record of a summary without these tags. Empty if it has no other."""
    event = _event(record)
    kept = [value for value in event.summary.value if value.tag not in tags]
    if len(kept) == len(event.summary.value):
        return record
    if not kept:
        return b""
    return _record(Event(wall_time=event.wall_time, step=event.step, summary={"value": kept}))


def _event(record: bytes) -> Any:
    return Event.FromString(record[_HEADER.size : -_FOOTER.size])


def _record(event: Any) -> bytes:
    data = event.SerializeToString()
    header = _HEADER.pack(len(data), _length_checksum(len(data)))
    return header + data + _FOOTER.pack(masked_crc32c(data))


@functools.lru_cache(maxsize=4096)
def _length_checksum(length: int) -> int:
    return masked_crc32c(struct.pack("<Q", length))
