"""Held-out loss of the live and averaged weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.choice import Choice
from scale_bema.batches import Example
from scale_bema.parallel import ranks
from scale_bema.train.job import Job
from scale_bema.train.preemption import StopSignals


class Interrupted(Exception):
    """A rank was told to stop during an evaluation. Raised on all of them."""


class Loss(NamedTuple):
    total: float = 0.0
    tokens: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.tokens

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.total + other.total, self.tokens + other.tokens)


def reported(averages: AverageSet | None) -> dict[str, Choice]:
    """The weights that an evaluation covers, by their name in `eval/<name>/loss`."""
    choices = {"live": Choice("live")}
    for method in averages.methods if averages else ():
        name = method.average
        for weights in method.evaluated():
            choices[f"{name}/{weights}" if name else weights] = Choice(weights, name)
    return choices


class Evaluator:
    def __init__(self, job: Job, signals: StopSignals, advance: Callable[[float], None]) -> None:
        """`advance` gets the fraction done of each pass over examples."""
        self._job, self._signals, self._advance = job, signals, advance

    def held_out(self, choice: Choice) -> float:
        with self._job.bema.swapped(choice) if self._job.bema else nullcontext():
            return self.loss(self._job.data.eval).mean

    def loss(self, examples: Sequence[Example]) -> Loss:
        """The loss of the weights that the model holds.

        Every example counts once: a short last batch is filled with rows that have no loss.
        """
        job, size = self._job, self._job.config.global_batch_size
        # Rows of like length waste the least on padding.
        order = sorted(range(len(examples)), key=lambda index: len(examples[index].tokens))
        loss = Loss()
        for start in range(0, len(order), size):
            whole, share = job.batch([examples[index] for index in order[start : start + size]])
            part, stop = ranks.all_reduce_sum([job.backend.evaluate(share), self._signals.received])
            if stop:
                raise Interrupted
            loss = loss.plus(Loss(part, whole.loss_tokens))
            self._advance(min(1.0, (start + size) / len(order)))
        return loss
