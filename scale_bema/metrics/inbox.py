"""`incoming/`: points that another process hands to the job that holds the run's folder.

That job amends and replaces its logs, so nobody else may write to them.
"""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics.rollbacks import are_main_curves, frequent_tags
from scale_bema.metrics.sinks import jsonl


def check_new(folder: Path, step: int, values: Mapping[str, float]) -> None:
    """A process that logs the run's own points or main curves is a second job."""
    points, taken, last_step = Counter[str](), set[str](), -1
    for row in jsonl.read_rows(folder / file_names.METRICS):
        points.update(jsonl.values_of(row).keys())
        last_step = max(last_step, row["step"])
        if row["step"] == step:
            taken.update(row)
    if step > last_step or are_main_curves(values, points):
        taken |= frequent_tags(points)
    if tags := taken.intersection(values):
        raise InputError(
            f"Another job is running in {folder}, and logs {min(tags)} itself. Until that job "
            f"ends, only an evaluation's new points can be added."
        )


def post(folder: Path, step: int, values: Mapping[str, float]) -> None:
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
    with atomic_write(folder / file_names.INCOMING / name) as partial:
        partial.write_text(json.dumps({"step": step, **values}) + "\n")


def collect(folder: Path, up_to: float) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the points up to a step, newest first. Each is deleted once the caller has taken it."""
    for path, step, values in reversed(_waiting(folder)):
        if step <= up_to:
            yield step, values
            path.unlink()


def abandon(folder: Path, first_step: int) -> None:
    """Set aside the scores of checkpoints that the run has gone back behind."""
    for path, step, _ in _waiting(folder):
        if step >= first_step:
            (folder / file_names.ABANDONED).mkdir(exist_ok=True)
            path.rename(folder / file_names.ABANDONED / path.name)


def _waiting(folder: Path) -> list[tuple[Path, int, dict[str, float]]]:
    paths = sorted((folder / file_names.INCOMING).glob("[0-9]*.jsonl"))
    return [(p, row["step"], jsonl.values_of(row)) for p in paths for row in jsonl.read_rows(p)]
