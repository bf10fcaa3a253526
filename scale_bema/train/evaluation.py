"""Held-out loss of the live and averaged weights."""

from collections.abc import Callable
from contextlib import nullcontext

from scale_bema.averaging.average import Weights
from scale_bema.parallel import ranks
from scale_bema.train.job import Job
from scale_bema.train.preemption import StopSignals


class Interrupted(Exception):
    """A rank was told to stop during an evaluation. Raised on all of them."""


def evaluate(job: Job, signals: StopSignals, advance: Callable[[float], None]) -> dict[str, float]:
    """Loss per response token for each kind of weights. `advance` gets the fraction done."""
    kinds: tuple[Weights, ...] = ("live", "ema", "bema") if job.bema else ("live",)
    losses: dict[str, float] = {}
    for number, weights in enumerate(kinds):
        with job.bema.swapped(weights) if job.bema else nullcontext():
            losses[weights] = held_out_loss(
                job, signals, lambda done, before=number: advance((before + done) / len(kinds))
            )
    return losses


def held_out_loss(job: Job, signals: StopSignals, advance: Callable[..., None]) -> float:
    """Every example counts once: a short last batch is filled with rows that have no loss."""
    examples, size = job.data.eval, job.config.global_batch_size
    assert size
    # Rows of like length waste the least on padding.
    order = sorted(range(len(examples)), key=lambda index: len(examples[index].tokens))
    loss_sum = tokens = 0.0
    for start in range(0, len(order), size):
        whole, share = job.batch([examples[index] for index in order[start : start + size]])
        part, stop = ranks.total([job.learner.evaluate(share), signals.received])
        if stop:
            raise Interrupted
        loss_sum += part
        tokens += whole.loss_tokens
        advance(min(1.0, (start + size) / len(order)))
    return loss_sum / tokens
