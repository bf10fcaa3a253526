"""The end of a run: writing the weights to ship, and saying what they gained.

The trainer and the callbacks share this. Every rank calls the functions that take a folder, and
each of those returns lines for rank 0 to print.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scale_bema.averaging.choice import Choice
from scale_bema.errors import InputError
from scale_bema.export.writer import foreign_entry
from scale_bema.file_names import BEMA_MODEL, EXPORT_RECORD, POWER_MODEL, TUNED_MODEL, TUNING
from scale_bema.hook.bema import BEMA
from scale_bema.hook.tuning import Trial, Tuning
from scale_bema.parallel import ranks
from scale_bema.run_folder import claim, tuning_record
from scale_bema.run_folder.tuning_record import TrialRecord, TuningRecord
from scale_bema.text import against

MAX_TUNING_EXAMPLES = 256
MIN_UNSEEN_EXAMPLES = 20
"""With fewer, a measured gain is reported as too uncertain to tell."""


@dataclass(frozen=True)
class Outcome:
    """A tuning, and its check on the held-out examples that took no part in it."""

    tuning: Tuning
    step: int
    examples: int
    """How many examples chose."""
    unseen_examples: int
    unseen: Mapping[str, float]
    """The metric on those examples of at least "live" and "tuned"."""
    metric: str = "loss"
    maximize: bool = False


def tuning_examples(held_out: int) -> int:
    """How many held-out examples, taken from the end, choose. 0 if none would be left to check."""
    return min(max(1, held_out // 4), MAX_TUNING_EXAMPLES) if held_out > 1 else 0


def why_not_tune(folder: Path) -> str | None:
    """None if tuning may write to the run's `folder` without overwriting somebody's files."""
    reason = None
    with ranks.raise_on_all_ranks(InputError, f"Reading {folder}"):
        if ranks.rank() == 0:
            try:
                tuned_before = tuning_record.read_record(folder) is not None
                if not is_replaceable(folder / TUNED_MODEL, as_export=tuned_before):
                    reason = f"{folder / TUNED_MODEL} holds files that tuning did not write"
            except InputError:
                reason = f"{folder / TUNING} is not a record that tuning can replace"
    return ranks.broadcast_object(reason)


def is_replaceable(target: Path, *, as_export: bool = True) -> bool:
    """Whether `target` is absent, empty or, with `as_export`, an earlier export."""
    if not target.is_dir():
        return not target.exists()
    entries = list(target.iterdir())
    exported = target / EXPORT_RECORD in entries and not foreign_entry(target)
    return not entries or (as_export and exported)


def ship_tuned(bema: BEMA, folder: Path, outcome: Outcome, tokenizer: Any, live: str) -> list[str]:
    """Write `tuned/` and `tuning.json`. `live` tells the user where the live weights are."""
    tuning = outcome.tuning
    best = next(_record(trial) for trial in tuning.trials if trial.choice == tuning.best)
    record = TuningRecord(
        version=tuning_record.VERSION,
        step=outcome.step,
        examples=outcome.examples,
        metric=outcome.metric,
        maximize=outcome.maximize,
        best=best,
        unseen={**outcome.unseen},
        trials=[*map(_record, tuning.trials)],
    )
    # The record goes first, because it is what marks `tuned/` as replaceable.
    claim.write_text(folder / TUNING, json.dumps(asdict(record), indent=1) + "\n")
    bema.export(folder / TUNED_MODEL, tuning.best, tokenizer=tokenizer)
    return _verdict(outcome, best, folder / TUNED_MODEL, live)


def ship_untuned(bema: BEMA, folder: Path, why: str, tokenizer: Any, *, checked: bool) -> list[str]:
    """Write `power/`. `checked` says whether `bema/` was compared with the live weights."""
    target, lines = folder / POWER_MODEL, [f"Tuning was skipped: {why}."]
    if not checked and bema.config.method != "power":
        lines.append(unchecked_note(folder))
    if not bema.averages.clock(bema.averages.method(Choice("power")), bema.progress):
        return [*lines, "The power average has made no update, so ship the live weights."]
    with ranks.raise_on_all_ranks(InputError, f"Reading {target}"):
        # Only `scale-bema average` records checkpoints, and its output is the user's.
        free = (
            ranks.rank() == 0
            and is_replaceable(target)
            and "checkpoints" not in _export_record(target)
        )
    if not ranks.broadcast_object(free):
        return [*lines, f"The power average was not written: {target} holds other files."]
    bema.export(target, "power", tokenizer=tokenizer)
    return [*lines, f"Ship {target}: the power average is the safe one without tuning."]


def stale_notes(folder: Path, step: int) -> list[str]:
    """A line for each folder to ship that holds the weights of another step."""
    steps = {
        name: _export_record(folder / name).get("step", step) for name in (TUNED_MODEL, POWER_MODEL)
    }
    return [f"{folder / name} is left from step {at}." for name, at in steps.items() if at != step]


def _export_record(target: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((target / EXPORT_RECORD).read_bytes()))
    return {}


def unchecked_note(folder: Path) -> str:
    return f"{folder / BEMA_MODEL} was not checked, and can be worse than the last step."


def bema_warning(
    folder: Path,
    averaged: float,
    live: float,
    metric: str = "loss",
    *,
    maximize: bool = False,
    name: str = BEMA_MODEL,
) -> str | None:
    """What to say if the average in `folder / name` measures worse than the live weights."""
    if _gain(averaged, live, maximize) >= 0:
        return None
    return (
        f"{folder / name} is worse than the live weights: its held-out {metric} is "
        f"{against(averaged, live)}."
    )


def _verdict(outcome: Outcome, best: TrialRecord, target: Path, live: str) -> list[str]:
    tuned, last, count = outcome.unseen["tuned"], outcome.unseen["live"], outcome.unseen_examples
    gain = _gain(tuned, last, outcome.maximize)
    check = f"On the {count:,} held-out example(s) that took no part in the choice, its"
    figures = f"{check} {outcome.metric} is {against(tuned, last)} for the live weights"
    if best.weights == "live":
        lines = [
            f"Ship {target}, which holds the live weights: no average beat them.",
            f"{check} {outcome.metric} is {last:.4f}, with no gain.",
        ]
    elif gain >= 0:
        lines = [f"Ship {target}, which holds {best}.", f"{figures}: a gain of {gain:.4f}."]
    else:
        lines = [f"Ship {live}, not {target}, which holds {best}.", f"{figures}."]
    if count < MIN_UNSEEN_EXAMPLES:
        lines.append("Those are too few examples to tell which weights are better. Hold out more.")
    return lines


def _gain(value: float, live: float, maximize: bool) -> float:
    return value - live if maximize else live - value


def _record(trial: Trial) -> TrialRecord:
    choice, searched = trial.choice, bool(trial.choice.values)
    return TrialRecord(
        choice.weights, choice.average, trial.alpha, searched, trial.score, choice.shrink
    )
