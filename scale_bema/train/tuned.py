"""The trainer's part in tuning: the examples that choose, and the record of what won."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from scale_bema.averaging.choice import Choice
from scale_bema.errors import InputError
from scale_bema.file_names import TUNING
from scale_bema.hook.tuning import Trial, Tuning
from scale_bema.run_folder import claim
from scale_bema.run_folder.tuning_record import VERSION, TrialRecord, TuningRecord
from scale_bema.train.bema_settings import BEMASettings
from scale_bema.train.evaluation import Evaluator, Loss
from scale_bema.train.job import Job

MAX_DEFAULT_EXAMPLES = 256


@dataclass(frozen=True)
class Tuned:
    tuning: Tuning
    examples: int
    """How many of the held-out examples chose."""
    unseen: dict[str, float]
    """The losses on the other ones, which the choice cannot flatter."""
    overall: dict[str, float]
    """The losses on all of them, as at every other evaluation."""


def tuning_examples(settings: BEMASettings, held_out: int) -> int:
    """How many held-out examples, taken from the end, choose the tuned weights."""
    if not settings.tunes:
        return 0
    count = settings.tune_examples or max(1, min(held_out // 4, MAX_DEFAULT_EXAMPLES))
    if count >= held_out:
        raise InputError(
            f"Tuning takes {count} of the {held_out} held-out examples, which leaves none to check "
            f"its choice on. Hold out more, or lower bema.tune_examples."
        )
    return count


def tune(job: Job, evaluator: Evaluator, choices: Mapping[str, Choice]) -> Tuned:
    """Find the best weights, and evaluate them beside `choices`."""
    bema, count = job.bema, tuning_examples(job.config.bema, len(job.data.eval))
    assert bema is not None
    others, choosing = job.data.eval[:-count], job.data.eval[-count:]
    tuning = bema.tune(lambda: evaluator.loss(choosing).mean)

    @functools.cache  # the winner may be one of `choices`
    def losses(choice: Choice) -> tuple[Loss, Loss]:
        with bema.swapped(choice):
            return evaluator.loss(others), evaluator.loss(choosing)

    parts = {name: losses(choice) for name, choice in {**choices, "tuned": tuning.best}.items()}
    unseen = {name: part.mean for name, (part, _) in parts.items()}
    return Tuned(tuning, count, unseen, {name: a.plus(b).mean for name, (a, b) in parts.items()})


def write_record(run: Path, tuned: Tuned, step: int) -> str:
    """Every rank calls it. Returns the winner in words."""
    trials = tuned.tuning.trials
    best = next(_entry(trial) for trial in trials if trial.choice == tuned.tuning.best)
    record = TuningRecord(
        version=VERSION,
        step=step,
        examples=tuned.examples,
        best=best,
        unseen={**tuned.unseen},
        trials=[*map(_entry, trials)],
    )
    claim.write_text(run / TUNING, json.dumps(asdict(record), indent=1) + "\n")
    return str(best)


def _entry(trial: Trial) -> TrialRecord:
    weights, average, alpha = trial.choice.weights, trial.choice.average, trial.choice.alpha
    return TrialRecord(weights, average, trial.alpha, alpha is not None, trial.score)
