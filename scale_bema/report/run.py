"""What a run's folder says of its losses, its launches and the weights that it still holds."""

import bisect
import json
import math
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from scale_bema import file_names
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.errors import InputError
from scale_bema.metrics.attempts import recorded_attempts
from scale_bema.metrics.log_history import TRAINER_STATE, find_trainer_state, read_history
from scale_bema.metrics.sinks import jsonl
from scale_bema.run_folder import steps, tuning_record
from scale_bema.text import weights_label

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

    def __str__(self) -> str:
        words = weights_label(self.kind)
        return words if self.average is None else f"{words} ({self.average})"


LIVE, TUNED = Weights("live"), Weights("tuned")


@dataclass
class Run:
    """Every loss is finite or NaN."""

    name: str
    folder: Path
    steps: array = field(default_factory=lambda: array("d"))
    losses: array = field(default_factory=lambda: array("d"))
    """The training loss at each of `steps`."""
    held_out: dict[int, dict[Weights, float]] = field(default_factory=dict)
    skipped: list[int] = field(default_factory=list)
    damaged_lines: int = 0
    last_step: int = 0
    planned_steps: int | None = None
    resumes: list[int] = field(default_factory=list)
    tuning: tuning_record.TuningRecord | None = None
    checkpoints: dict[int, Path] = field(default_factory=dict)
    exports: dict[str, int] = field(default_factory=dict)
    """The step that each of model/, bema/, tuned/ and power/ records."""
    from_pretrain: bool = False
    """A run of Megatron's `pretrain`, whose live weights are in Megatron's own checkpoints."""
    from_trainer_state: bool = False
    """A Transformers Trainer's run, of which only the losses are read."""

    def unseen(self, step: int) -> dict[Weights, float]:
        """The losses on the examples that took no part in tuning, if the run tuned at `step`."""
        if self.tuning is None or self.tuning.step != step or self.tuning.maximize:
            return {}
        return {
            Weights(match[2], match[1]): finite_or_nan(loss)
            for name, loss in self.tuning.unseen.items()
            if (match := _EVALUATION.fullmatch(f"eval/{name}/loss"))
        }

    def has_export(self, name: str, step: int | None = None) -> bool:
        """Whether that folder is of `step`, by default the last, and not of an earlier end."""
        step = self.last_step if step is None else step
        if name != file_names.LIVE_MODEL:  # an average counts applied steps
            step -= sum(skipped <= step for skipped in self.skipped)
        return self.exports.get(name) == step

    @property
    def status(self) -> str:
        damage = f" {self.damaged_lines:,} line(s) of {file_names.METRICS} could not be read."
        return self._progress() + (damage if self.damaged_lines else "")

    def _progress(self) -> str:
        where = f"step {self.last_step:,}"
        if self.planned_steps is not None:
            where += f" of {self.planned_steps:,}"
        ended = self.exports.get(file_names.LIVE_MODEL) == self.last_step
        if self.from_pretrain:
            ended = self.last_step in self.checkpoints and self.has_export(file_names.BEMA_MODEL)
        if ended and self.last_step >= (self.planned_steps or 0):
            return f"Finished at {where}."
        if (self.folder / file_names.STOPPED).exists():
            return f"Stopped at {where}; the same command goes on from there."
        if self.losses and math.isnan(self.losses[-1]):
            return f"The training loss is not finite at {where}, the last one logged."
        return f"{'Not finished: logged' if self.planned_steps else 'Logged'} up to {where}."


def read_run(folder: Path, name: str) -> Run:
    attempts, log = recorded_attempts(folder), folder / file_names.METRICS
    if not attempts and not log.is_file():
        return _read_trainer_run(folder, name)
    run = Run(name, folder.absolute(), tuning=tuning_record.read_record(folder))
    try:
        if log.is_file():
            _read_rows(run, _rows(run, log), log)
    except OSError as error:
        raise InputError(f"{log} cannot be read: {error.strerror}.") from None
    for attempt in attempts:  # going back to an earlier step abandons the resumes after it
        run.resumes = [step for step in run.resumes if step < attempt.resume_step]
        run.resumes += [attempt.resume_step] if attempt.resume_step else []
    run.from_pretrain = (folder / file_names.PRETRAIN_PLAN).exists()
    for export in (*file_names.MODELS, *[file_names.POWER_MODEL] * run.from_pretrain):
        if (step := _read_int(folder / export / file_names.EXPORT_RECORD, "step")) is not None:
            run.exports[export] = step
    if run.from_pretrain:
        run.checkpoints = _megatron_checkpoints(run.folder)
        run.planned_steps = _read_int(folder / file_names.PRETRAIN_PLAN, "steps")
    else:
        run.checkpoints = steps.checkpoints(run.folder / file_names.CHECKPOINTS)
        run.planned_steps = _read_int(folder / file_names.CONFIG, "steps")
    return run


def finite_or_nan(value: object) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _MAX_LOSS else math.nan


def _megatron_checkpoints(folder: Path) -> dict[int, Path]:
    """Those up to the one that Megatron's tracker names. A later one may be half written."""
    try:
        newest = int((folder / "latest_checkpointed_iteration.txt").read_bytes())
    except (OSError, ValueError):
        return {}
    found = {
        int(match[1]): path
        for path in sorted(folder.glob("iter_*"))
        if (match := re.fullmatch(r"iter_([0-9]+)", path.name))
    }
    return {step: path for step, path in found.items() if step <= newest}


def _read_trainer_run(folder: Path, name: str) -> Run:
    if (state := find_trainer_state(folder)) is None:
        raise InputError(
            f"{folder} is not the folder of a run: it has no {file_names.METRICS} and no "
            f"{TRAINER_STATE}."
        )
    rows: dict[int, dict[str, float]] = {}
    for step, values in read_history(state):
        losses = {ours: values[tag] for tag, ours in _TRAINER_TAGS.items() if tag in values}
        rows.setdefault(step, {"step": step}).update(losses)
    run = Run(name, folder.absolute(), from_trainer_state=True)
    _read_rows(run, (rows[step] for step in sorted(rows)), state)
    return run


def _read_rows(run: Run, rows: Iterable[dict[str, Any]], log: Path) -> None:
    known: set[str] = set()
    evaluations: dict[str, Weights] = {}
    for row in rows:
        step = row["step"]
        place = bisect.bisect_right(run.steps, step)
        # A late line adds to an earlier step. A second training loss there is another run's.
        repeated = "train/loss" in row and place and run.steps[place - 1] == step
        if not 0 <= step < 2**53 or (step < run.last_step and repeated):
            raise InputError(f"{log} has step {step} after {run.last_step}: it is not one run's.")
        run.last_step = max(run.last_step, step)
        if not known.issuperset(row):
            known.update(row)
            matches = filter(None, map(_EVALUATION.fullmatch, row))
            evaluations |= {match[0]: Weights(match[2], match[1]) for match in matches}
        if "train/loss" in row:
            run.steps.insert(place, step)
            run.losses.insert(place, finite_or_nan(row["train/loss"]))
        if "train/skipped" in row:
            run.skipped.append(step)
        for tag, weights in evaluations.items():
            if tag in row:
                if not isinstance(row[tag], int | float | None):  # jq writes NaN as null
                    raise InputError(f"{tag} at step {step} in {log} is not a number.")
                run.held_out.setdefault(step, {})[weights] = finite_or_nan(row[tag])
    run.held_out = dict(sorted(run.held_out.items()))
    if not (run.steps or run.held_out) and log.stat().st_size:
        raise InputError(f"{log} has no line with a whole-number step and a loss.")


def _rows(run: Run, log: Path) -> Iterator[dict[str, Any]]:
    with log.open("rb") as lines:
        for line in lines:
            if row := jsonl.parse_row(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):  # the last may still be being written
                run.damaged_lines += 1


def _read_int(path: Path, key: str) -> int | None:
    """None if the file does not give it. The report then claims nothing that depends on it."""
    try:
        value = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())[key]
    except (OSError, ValueError, yaml.YAMLError, RecursionError, KeyError, TypeError):
        return None
    return value if type(value) is int else None
