"""One run through the real hook: train, tune, and score each set of weights on other examples."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from benchmarks.study import training
from benchmarks.study.results import GAMMAS
from benchmarks.study.tasks import Task
from scale_bema import BEMAConfig, attach
from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.config import suited_update_freq
from scale_bema.hook.tuning import Trial


def measure(task: Task, rate: float, schedule: str, seed: int) -> dict[str, Any]:
    model, optimizer = task.start(rate, seed)
    powers = {f"g{gamma}": BEMAConfig(method="power", gamma=gamma) for gamma in GAMMAS}
    standard = BEMAConfig(update_freq=suited_update_freq(task.steps))
    bema = attach(model, standard, optimizer=optimizer, extra=powers)
    task.fit(model, optimizer, schedule, seed)

    reporting, choosing = task.split()
    trials = bema.tune(lambda: training.loss(model, choosing)).trials
    choices = {"live": Choice("live"), "BEMA": Choice("bema")}
    for gamma in GAMMAS:
        choices[f"power {gamma}"] = Choice(average=f"g{gamma}")
        choices[f"tuned {gamma}"] = winner(trials, f"g{gamma}")
    metrics = {"loss": training.loss}
    if task.sampled:
        metrics["accuracy"] = training.accuracy
        by_errors = bema.tune(lambda: 1 - training.accuracy(model, choosing)).trials
        choices |= {f"by accuracy {gamma}": winner(by_errors, f"g{gamma}") for gamma in GAMMAS}

    @cache  # several γ often have the same winner
    def score(metric: str, choice: Choice) -> float:
        with bema.swapped(choice):
            return metrics[metric](model, reporting)

    result = {m: {name: score(m, choice) for name, choice in choices.items()} for m in metrics}
    bema.detach()
    return result | {
        "choices": {name: repr(choice) for name, choice in choices.items()},
        "trials": {repr(trial.choice): trial.score for trial in trials},
    }


def winner(trials: Sequence[Trial], power: str) -> Choice:
    """What tuning would have chosen had the run kept only this power average beside BEMA."""
    own = (trial for trial in trials if trial.choice.average in (None, power))
    return min(own, key=lambda trial: trial.score).choice
