"""Held-out loss of the live and averaged weights."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np

from scale_bema.averaging.average_set import Choice
from scale_bema.batches.balance import stable_argsort
from scale_bema.errors import InputError
from scale_bema.hook.finish import HeldOut, Score, mean
from scale_bema.hook.reporting import Advance
from scale_bema.parallel import ranks
from scale_bema.train.job import Job
from scale_bema.train.preemption import StopSignals
from scale_bema.train.settings import BEMASettings


class Interrupted(Exception):
    """The run is to stop before its end. Raised on all ranks."""


def check_tune_examples(settings: BEMASettings, held_out: int) -> None:
    if (count := settings.tune_examples) and count >= held_out:
        raise InputError(
            f"Tuning takes {count} of the {held_out} held-out examples, which leaves none to test "
            f"its result on. Hold out more, or lower bema.tune_examples."
        )


class Evaluator:
    metric, maximize = "loss", False

    def __init__(self, job: Job, signals: StopSignals) -> None:
        self._job, self._signals = job, signals
        self.by_step: dict[int, dict[str, float]] = {}
        """The scores of this launch's evaluations."""
        self.rows = np.arange(len(job.data.eval))
        """An index for each held-out example that can be scored."""

    def score(self, choice: Choice, advance: Advance) -> float:
        """The mean on all held-out examples. `advance` gets the number in each batch."""
        scores = []
        with self._job.bema.swapped(choice) if self._job.bema else nullcontext():
            for count, score in self._batch_scores(self.rows):
                scores.append(score)
                advance(count)
        return mean(scores)

    def for_tuning(self) -> HeldOut:
        def score(rows: Sequence[int]) -> Score:
            scores = [s for _, s in self._batch_scores(self.rows[list(rows)])]
            return Score(mean(scores), sum(score.weight for score in scores))

        return HeldOut(
            len(self.rows),
            score,
            metric=self.metric,
            maximize=self.maximize,
            selection_examples=self._job.config.bema.tune_examples,
        )

    def _batch_scores(self, rows: np.ndarray) -> Iterator[tuple[int, Score]]:
        """Each batch's number of examples, and its loss under the weights that the model holds.

        Every example counts once: a short last batch is filled with rows that have no loss.
        """
        job, size = self._job, self._job.config.global_batch_size
        # Rows of like length waste the least on padding.
        by_length = rows[stable_argsort(job.data.eval.lengths(rows))]
        for start in range(0, len(rows), size):
            batch = job.batch(job.data.eval, by_length[start : start + size])
            total, stop = ranks.all_reduce_sum(
                [job.backend.evaluate(batch.share), self._signals.received]
            )
            if stop:
                raise Interrupted
            yield len(batch.lengths), Score(total / (batch.loss_tokens or 1), batch.loss_tokens)
