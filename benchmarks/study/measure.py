"""One run through the real hook: train, tune, and score each set of weights on the test split."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from benchmarks.study import training
from benchmarks.study.tasks import Task
from scale_bema import BEMA, BEMAConfig, attach
from scale_bema.averaging.average_set import Choice
from scale_bema.averaging.config import suited_update_freq
from scale_bema.hook.finish import HeldOut, Score, decide


def measure(task: Task, rate: float, schedule: str, seed: int) -> dict[str, Any]:
    model, optimizer = task.start(rate, seed)
    bema = attach(model, BEMAConfig(suited_update_freq(task.steps)), optimizer=optimizer)
    task.fit(model, optimizer, schedule, seed)

    def shipped(held_out: HeldOut) -> tuple[Choice, dict[str, Any]]:
        verdict = decide(bema, held_out)
        return bema.averages.resolve(Choice(), bema.progress), asdict(verdict)

    by_loss = _held_out(task, model, "loss")
    choices = {name: Choice(name) for name in ("live", "standard", "power")}
    choices["auto"], verdict = shipped(by_loss)
    if bema.averages.for_adapter:
        with _without_the_adapters_average(bema):
            choices["auto without γ = 3"], _ = shipped(by_loss)
    metrics = {"loss": training.loss}
    if task.sampled:
        metrics["accuracy"] = training.accuracy
        choices["by accuracy"], _ = shipped(_held_out(task, model, "accuracy"))

    scores: dict[tuple[str, Choice], float] = {}
    # The verdict already has these two losses, whose passes are a fifth of a large model's run.
    if test := verdict["test"]:
        scores["loss", choices["auto"]] = test["score"]
        scores["loss", Choice("live")] = test["live"]  # last, as auto may have chosen live

    def score(metric: str, choice: Choice) -> float:
        if (metric, choice) not in scores:
            with bema.swapped(choice):
                scores[metric, choice] = metrics[metric](model, task.test_split())
        return scores[metric, choice]

    result = {m: {name: score(m, choice) for name, choice in choices.items()} for m in metrics}
    bema.detach()
    return result | {"verdict": verdict}


def _held_out(task: Task, model: nn.Module, metric: str) -> HeldOut:
    def score(rows: Sequence[int]) -> Score:
        examples = [task.held_out[row] for row in rows]
        if metric == "accuracy":
            return Score(training.accuracy(model, examples), len(examples))
        return Score(training.loss(model, examples), sum(e.response_len for e in examples))

    return HeldOut(len(task.held_out), score, metric=metric, maximize=metric == "accuracy")


@contextmanager
def _without_the_adapters_average(bema: BEMA) -> Iterator[None]:
    """Hide it from the fit, to show what it adds."""
    averages = bema.averages
    bema.averages = replace(averages, for_adapter=False)
    yield
    bema.averages = averages
