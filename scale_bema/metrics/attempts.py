"""`attempts.jsonl` has a line for each launch, and so shows which code trained which steps."""

import bisect
import dataclasses
import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.metrics import sinks
from scale_bema.provenance import Snapshot
from scale_bema.provenance.manifest import describe_changes, describe_launch, read_manifest
from scale_bema.text import printable

FORMAT_VERSION = 2
"""Also the version of the attempt's lines in metrics.jsonl. From 2 on they may be out of order."""


@dataclass(frozen=True)
class Attempt:
    """One launch of a run."""

    number: int
    """Counts from 1."""
    run_id: str
    """The same for all attempts in a folder."""
    resume_step: int
    time: str
    host: str
    command: list[str]
    layout: dict[str, Any] | None = None
    snapshot: str | None = None
    """The snapshot's name."""
    snapshot_path: str | None = None
    """Relative to the run's folder if it lies inside, so that the run can be moved."""
    commit: str | None = None
    steps: range = range(0)
    """The steps of this launch that are still in the metrics. Empty if a resume undid them all."""


def read_attempts(folder: Path) -> list[Attempt]:
    """The launches of the run in `folder`, oldest first, each with the steps that it made."""
    folder = Path(folder)
    attempts = recorded_attempts(folder)
    if not attempts:
        raise InputError(f"{folder} is not the folder of a run: it records no attempt.")
    logged = sorted(row["step"] for row in sinks.read_rows(folder / file_names.METRICS))
    # Newest first: an attempt made the steps from its resume up to where a later attempt resumed.
    for index in reversed(range(len(attempts))):
        start = attempts[index].resume_step
        steps = range(start + 1, (logged[-1] if logged else 0) + 1)
        attempts[index] = dataclasses.replace(attempts[index], steps=steps)
        del logged[bisect.bisect_right(logged, start) :]
    return attempts


def recorded_attempts(folder: Path) -> list[Attempt]:
    """Like `read_attempts`, but without `steps`, and empty for a folder that is not a run."""
    path = folder / file_names.ATTEMPTS
    try:
        lines = path.read_bytes().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    attempts = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue  # The launch was killed while writing this line, so it trained no step.
        try:
            if (version := record.pop("version")) not in range(1, FORMAT_VERSION + 1):
                raise InputError(
                    f"{path} has format {version}; this release reads 1 to {FORMAT_VERSION}."
                )
            attempts.append(Attempt(**record))
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"Line {number} of {path} is not the record of an attempt.") from None
    return attempts


def next_attempt(
    folder: Path, previous: Attempt | None, resume_step: int, snapshot: Snapshot | None
) -> Attempt:
    launch = snapshot.record.launch if snapshot else describe_launch()
    path = snapshot.path if snapshot else None
    if path and path.is_relative_to(folder.resolve()):
        path = path.relative_to(folder.resolve())
    return Attempt(
        number=previous.number + 1 if previous else 1,
        run_id=previous.run_id if previous else uuid.uuid4().hex[:8],
        resume_step=resume_step,
        time=launch.time,
        host=launch.host,
        command=launch.command,
        layout=launch.layout,
        snapshot=snapshot.name if snapshot else None,
        snapshot_path=str(path) if path else None,
        commit=snapshot.record.commit if snapshot else None,
    )


def record_attempt(folder: Path, attempt: Attempt) -> None:
    record = {"version": FORMAT_VERSION, **dataclasses.asdict(attempt)}
    del record["steps"]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / file_names.ATTEMPTS).open("a+b") as file:
        # A kill may have left half a line, which this record must not be joined to.
        file.seek(max(file.tell() - 1, 0))
        ends_mid_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * ends_mid_line + json.dumps(record).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def change_notice(folder: Path, earlier: list[Attempt], snapshot: Snapshot | None) -> list[str]:
    """Lines that say how the code differs from the last snapshot of the `earlier` attempts."""
    previous = next((attempt for attempt in reversed(earlier) if attempt.snapshot), None)
    if not (snapshot and previous and previous.snapshot_path) or previous.snapshot == snapshot.name:
        return []
    try:
        changes = describe_changes(read_manifest(folder / previous.snapshot_path), snapshot.record)
    except InputError:
        changes = ["the earlier snapshot is gone, so the files cannot be compared"]
    names = f"snapshot {previous.snapshot} -> {snapshot.name}"
    title = f"The code changed since attempt {previous.number}: {names}"
    return [printable(title), *(f"  {line}" for line in changes)]
