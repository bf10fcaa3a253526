"""The live and the averaged weights on the batches of one validation, and tuning on those."""

import functools
from collections.abc import Sequence

from megatron.training import global_vars

from scale_bema.averaging.choice import Choice
from scale_bema.hook import BEMA, measurements, shipping, tuning
from scale_bema.integrations.megatron_lm.validation import ValidationBatches, mean


class Comparison:
    """Every rank makes one, outside any swap."""

    def __init__(
        self,
        bema: BEMA,
        iteration: int,
        sets: Sequence[ValidationBatches],
        known: dict[Choice, list[float]],
    ) -> None:
        """`known` has the loss on each set of the weights that Megatron evaluated itself."""
        self._bema, self.iteration, self._sets, self._known = bema, iteration, sets, known
        self.choices = measurements.reported(bema)

    def loss(self, choice: Choice) -> float:
        return mean(self._sets, self._by_set(choice))

    def metrics(self, choices: dict[str, Choice]) -> dict[str, float]:
        """By the trainer's tags. Each of several sets also gets tags with Megatron's suffix."""
        values = {f"eval/{name}/loss": self.loss(choice) for name, choice in choices.items()}
        if len(self._sets) > 1:
            labels = global_vars.get_args().validation_set_names or range(len(self._sets))
            for name, choice in choices.items():
                for label, loss in zip(labels, self._by_set(choice), strict=False):
                    values[f"eval-{label}/{name}/loss"] = loss
        return values

    def tune(self, examples: int | None, other: "Comparison | None") -> shipping.Outcome | str:
        """Each set's last `examples` choose, and the rest check. Text says why that cannot be done.

        A single batch cannot be split, so that of `other`, another validation, then chooses.
        """
        settings = global_vars.get_run_config().validation
        size = settings.eval_global_batch_size
        choosing, checking = [], []
        for batches in self._sets:
            count = len(batches.iterations)
            wanted = (examples or shipping.tuning_examples(count * size)) // size
            kept = max(1, count - max(1, wanted))
            checking.append(batches[:kept])
            if kept < count:
                choosing.append(batches[kept:])
        if not choosing and other and not settings.full_validation:
            choosing = [*other._sets]
        if not choosing:
            return "one validation batch is too few, so raise --eval-iters"
        try:
            found = tuning.tune(
                self._bema.averages,
                self._bema.progress,
                lambda choice: mean(choosing, self._evaluate(choosing, choice)),
            )
        except tuning.NoFiniteScore:
            return "no weights have a finite validation loss"
        check = functools.cache(lambda choice: mean(checking, self._evaluate(checking, choice)))
        unseen = {
            name: check(each) for name, each in (self.choices | {"tuned": found.best}).items()
        }
        counts = (size * sum(len(b.iterations) for b in part) for part in (choosing, checking))
        return shipping.Outcome(found, self.iteration, next(counts), next(counts), unseen)

    def _by_set(self, choice: Choice) -> list[float]:
        if choice not in self._known:
            self._known[choice] = self._evaluate(self._sets, choice)
        return self._known[choice]

    def _evaluate(self, sets: Sequence[ValidationBatches], choice: Choice) -> list[float]:
        # Even a swap to the live weights puts back the random streams and the routers' counts.
        with self._bema.swapped(choice):
            return [batches.loss() for batches in sets]
