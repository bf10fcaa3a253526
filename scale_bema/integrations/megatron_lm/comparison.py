"""The live and the averaged weights on the batches of one validation."""

from collections.abc import Sequence

from megatron.training import global_vars

from scale_bema.averaging.choice import Choice
from scale_bema.hook import BEMA, measurements
from scale_bema.hook.held_out import HeldOut, Score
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

    def metrics(self) -> dict[str, float]:
        """By the trainer's tags. Each of several sets also gets tags with Megatron's suffix."""
        values = {f"eval/{name}/loss": self.loss(choice) for name, choice in self.choices.items()}
        if len(self._sets) > 1:
            labels = global_vars.get_args().validation_set_names or range(len(self._sets))
            for name, choice in self.choices.items():
                for label, loss in zip(labels, self._by_set(choice), strict=False):
                    values[f"eval-{label}/{name}/loss"] = loss
        return values

    def held_out(self, examples: int | None, other: "Comparison | None") -> HeldOut:
        """Its batches for `finish`. A single one cannot be split, so that of `other` joins it."""
        settings, sets = global_vars.get_run_config().validation, [*self._sets]
        is_single = sum(len(batches.iterations) for batches in sets) == 1
        if is_single and other and not settings.full_validation:
            sets += other._sets
        units = [batches.only([iteration]) for batches in sets for iteration in batches.iterations]

        def score(chosen: Sequence[int]) -> Score:
            return Score(sum(units[unit].loss() for unit in chosen) / len(chosen), len(chosen))

        size = settings.eval_global_batch_size
        return HeldOut(len(units), score, size, selection_examples=examples)

    def _by_set(self, choice: Choice) -> list[float]:
        if choice not in self._known:
            # Even a swap to the live weights puts back the random streams and the routers' counts.
            with self._bema.swapped(choice):
                self._known[choice] = [batches.loss() for batches in self._sets]
        return self._known[choice]
