"""Held-out loss of the live and averaged weights."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from scale_bema.averaging.choice import Choice
from scale_bema.batches import Example
from scale_bema.errors import InputError
from scale_bema.hook import shipping
from scale_bema.parallel import ranks
from scale_bema.train.bema_settings import BEMASettings
from scale_bema.train.job import Job
from scale_bema.train.preemption import StopSignals


class Interrupted(Exception):
    """The run is to stop before its end. Raised on all ranks."""


class Loss(NamedTuple):
    total: float = 0.0
    tokens: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.tokens

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.total + other.total, self.tokens + other.tokens)


def tuning_examples(settings: BEMASettings, held_out: int) -> int:
    """How many held-out examples, taken from the end, choose the tuned weights. 0 if none do."""
    if not (settings.enabled and settings.tunes):
        return 0
    if (count := settings.tune_examples or shipping.tuning_examples(held_out)) >= held_out:
        raise InputError(
            f"Tuning takes {count} of the {held_out} held-out examples, which leaves none to check "
            f"its choice on. Hold out more, or lower bema.tune_examples."
        )
    return count


class Evaluator:
    metric, maximize = "loss", False

    def __init__(self, job: Job, signals: StopSignals, advance: Callable[[float], None]) -> None:
        """`advance` gets the fraction done of each pass over examples."""
        self._job, self._signals, self._advance = job, signals, advance
        self.by_step: dict[int, dict[str, float]] = {}
        """The scores of this launch's evaluations."""
        # The two parts of the last step's held-out data. Tuning reuses that evaluation's losses.
        self.choosing, self.unseen = functools.cache(self._choosing), functools.cache(self._unseen)

    def held_out(self, choice: Choice) -> float:
        """The mean loss on all held-out examples."""
        if not self.tuning_examples:
            return self._swapped_loss(choice, self._job.data.eval).mean
        return self.unseen(choice).plus(self.choosing(choice)).mean

    @property
    def tuning_examples(self) -> int:
        """How many held-out examples choose the tuned weights. 0 before the last step."""
        job = self._job
        return tuning_examples(job.config.bema, len(job.data.eval)) * (job.step == job.config.steps)

    def _choosing(self, choice: Choice) -> Loss:
        return self._swapped_loss(choice, self._job.data.eval[-self.tuning_examples :])

    def _unseen(self, choice: Choice) -> Loss:
        return self._swapped_loss(choice, self._job.data.eval[: -self.tuning_examples])

    def _swapped_loss(self, choice: Choice, examples: Sequence[Example]) -> Loss:
        with self._job.bema.swapped(choice) if self._job.bema else nullcontext():
            return self._loss(examples)

    def _loss(self, examples: Sequence[Example]) -> Loss:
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
