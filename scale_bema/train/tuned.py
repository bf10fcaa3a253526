"""The trainer's part in tuning: the examples that choose, and the record of what won."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scale_bema.averaging.tuning import Trial, Tuning
from scale_bema.batches import Example
from scale_bema.data import Data
from scale_bema.errors import InputError
from scale_bema.metrics.tuning_record import FILE_NAME, VERSION, describe
from scale_bema.train import folder
from scale_bema.train.bema_settings import BEMASettings

MAX_DEFAULT_EXAMPLES = 256


def split(data: Data, settings: BEMASettings) -> tuple[Data, Sequence[Example]]:
    """Take the examples that choose out of those that report, whose losses they would flatter."""
    if not settings.tunes:
        return data, ()
    count = settings.tune_examples or max(1, min(len(data.eval) // 4, MAX_DEFAULT_EXAMPLES))
    if count >= len(data.eval):
        raise InputError(
            f"Tuning takes {count} of the {len(data.eval)} held-out examples, which leaves none to "
            f"report on. Hold out more, or lower bema.tune_examples."
        )
    note = f"eval: the last {count:,} are for tuning, and losses are reported on the others."
    return replace(data, eval=data.eval[:-count], notes=[*data.notes, note]), data.eval[-count:]


def write_record(run: Path, tuning: Tuning, step: int, examples: int) -> str:
    """Every rank calls it. Returns the winner in words."""
    best = next(_entry(trial) for trial in tuning.trials if trial.choice == tuning.best)
    record = {"version": VERSION, "step": step, "examples": examples, "best": best}
    record["trials"] = [_entry(trial) for trial in tuning.trials]
    folder.write_text(run / FILE_NAME, json.dumps(record, indent=1) + "\n")
    return describe(best)


def _entry(trial: Trial) -> dict[str, Any]:
    return {
        "weights": trial.choice.weights,
        "average": trial.choice.average,
        "alpha": trial.alpha,
        "searched": trial.choice.alpha is not None,
        "loss": trial.score,
    }
