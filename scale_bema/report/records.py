"""Reads a run's losses, from `metrics.jsonl` or a Transformers Trainer's state, and its records.

Any of these files may have been damaged or edited since the run wrote it.
"""

import bisect
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from scale_bema import file_names
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.errors import InputError
from scale_bema.metrics import sinks
from scale_bema.metrics.attempts import recorded_attempts
from scale_bema.metrics.log_history import find_trainer_state, read_history
from scale_bema.text import weights_label

T = TypeVar("T")

# `eval/KIND/loss`, or `eval/NAME/KIND/loss` for an extra average.
_EVALUATION = re.compile(rf"eval/(?:([^/]+)/(?!live|tuned))?({'|'.join(WEIGHTS)}|tuned)/loss")
_TRAINER_TAGS = {
    "train/loss": "train/loss",
    "eval/loss": "eval/live/loss",
    "eval/bema_loss": "eval/bema/loss",
}
_MAX_LOSS = 1e30
"""A loss beyond ± this counts as not finite. No axis could show it beside the others."""


class Weights(NamedTuple):
    """One of the models that a run evaluates."""

    kind: str
    average: str | None = None
    """The name of an extra average."""

    def __str__(self) -> str:
        words = weights_label(self.kind)
        return words if self.average is None else f"{words} ({self.average})"


LIVE, TUNED = Weights("live"), Weights("tuned")


@dataclass
class Log:
    """What a run logged. Every loss is finite or NaN."""

    steps: array = field(default_factory=lambda: array("d"))
    losses: array = field(default_factory=lambda: array("d"))
    """The training loss at each of `steps`."""
    held_out: dict[int, dict[Weights, float]] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    damaged_lines: int = 0
    last_step: int = 0
    resumes: list[int] = field(default_factory=list)

    @property
    def first_step(self) -> int:
        """Above 1 if the run began from another run's checkpoint."""
        return int(self.steps[0]) if self.steps else 1

    @property
    def held_out_curves(self) -> dict[Weights, dict[int, float]]:
        curves: dict[Weights, dict[int, float]] = {}
        for step, losses in self.held_out.items():
            for weights, loss in losses.items():
                curves.setdefault(weights, {})[step] = loss
        return curves

    @property
    def average(self) -> Weights | None:
        """The main average, among those that were evaluated."""
        main = [w for w in self.held_out_curves if not w.average and w not in (LIVE, TUNED)]
        return min(main, key=lambda weights: weights.kind != "bema", default=None)

    @property
    def applied_steps(self) -> int:
        """The last step as the average counts it: skipped optimizer steps are left out."""
        return self.last_step - len(self.skipped)


def read_log(folder: Path) -> Log | None:
    """None if nothing logged there."""
    log, attempts, path = Log(), recorded_attempts(folder), folder / file_names.METRICS
    if path.is_file():
        try:
            _add_rows(log, _jsonl_rows(log, path), path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        if not (log.steps or log.held_out) and path.stat().st_size:
            raise InputError(f"{path} has no line with a whole-number step and a loss.")
    elif not attempts:
        if (state := find_trainer_state(folder)) is None:
            return None
        _add_rows(log, _trainer_rows(state), state)
        # A Trainer that logs rarely may have saved a later step than it has logged.
        if saved := re.fullmatch("checkpoint-([0-9]+)", state.parent.name):
            log.last_step = max(log.last_step, int(saved[1]))
    for attempt in attempts:  # Going back to an earlier step abandons the resumes after it.
        log.resumes = [step for step in log.resumes if step < attempt.resume_step]
        if 0 < attempt.resume_step < log.last_step:  # Otherwise it added no steps.
            log.resumes.append(attempt.resume_step)
    return log


def read_stored(path: Path) -> Any:
    """A JSON or YAML file, or None if it cannot be read. The report then does without it."""
    try:
        return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return None


def validated(kind: type[T], content: Any, source: str) -> T:
    """`content` as the dataclass `kind`. The error names `source` and the field."""
    try:
        return TypeAdapter(kind).validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its top level"
        raise InputError(f"{source} is damaged. At {where}: {first['msg']}.") from None


def _trainer_rows(state: Path) -> list[dict[str, float]]:
    rows: dict[int, dict[str, float]] = {}
    for step, values in read_history(state):
        losses = {ours: values[tag] for tag, ours in _TRAINER_TAGS.items() if tag in values}
        rows.setdefault(step, {"step": step}).update(losses)
    return [rows[step] for step in sorted(rows)]


def _jsonl_rows(log: Log, path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as lines:
        for line in lines:
            if row := sinks.parse_row(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):  # The last may be half written.
                log.damaged_lines += 1


def _add_rows(log: Log, rows: Iterable[dict[str, Any]], path: Path) -> None:
    known: set[str] = set()
    evaluations: dict[str, Weights] = {}
    for row in rows:
        step = row["step"]
        if not 0 <= step < 2**53:
            raise InputError(f"{path} has step {step}, which no run can have.")
        log.last_step = max(log.last_step, step)
        if not known.issuperset(row):  # Matching every row's tags would be slow.
            known.update(row)
            matches = filter(None, map(_EVALUATION.fullmatch, row))
            evaluations |= {match[0]: Weights(match[2], match[1]) for match in matches}
        if "train/loss" in row:  # A late line inserts an earlier step, or replaces its loss.
            place = slice(bisect.bisect_left(log.steps, step), bisect.bisect_right(log.steps, step))
            log.steps[place] = array("d", [step])
            log.losses[place] = array("d", [_finite_or_nan(row["train/loss"])])
        if "train/skipped" in row:
            log.skipped.add(step)
        for tag, weights in evaluations.items():
            if tag in row:
                if not isinstance(row[tag], int | float | None):  # jq writes NaN as null.
                    raise InputError(f"{tag} at step {step} in {path} is not a number.")
                log.held_out.setdefault(step, {})[weights] = _finite_or_nan(row[tag])
    log.held_out = dict(sorted(log.held_out.items()))


def _finite_or_nan(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _MAX_LOSS else math.nan
