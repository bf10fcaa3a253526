"""Which of a Trainer's held-out examples choose the tuned weights, and by which metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, Subset
from transformers.trainer_utils import has_length

from scale_bema.errors import ScaleBemaError
from scale_bema.hook import shipping

MAX_CHECKING_EXAMPLES = 1024

Rows = dict[str | None, list[int]]
"""Row numbers in each eval dataset. An `eval_dataset` that is no dict has the name None."""


class CannotTune(ScaleBemaError):
    """Its message completes the sentence "Tuning was skipped: ..."."""


@dataclass(frozen=True)
class Metric:
    """The Trainer's `metric_for_best_model`, or else its loss."""

    name: str
    """As the live weights report it, without `eval_`."""
    maximize: bool
    dataset: str | None
    """The one of several eval datasets that its name begins with, if any."""

    @classmethod
    def of(cls, trainer: Any, *, bema_metrics: bool) -> "Metric":
        """`bema_metrics` says whether evaluations report `eval_bema_*` metrics."""
        given = trainer.args.metric_for_best_model
        name = (given or "loss").removeprefix("eval_")
        name = name.removeprefix("bema_") if bema_metrics else name
        datasets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
        owners = [key for key in datasets if name.startswith(f"{key}_")]
        dataset = max(owners, key=lambda key: len(str(key)), default=None)
        return cls(name, bool(given and trainer.args.greater_is_better), dataset)

    @property
    def is_loss(self) -> bool:
        return self.name == ("loss" if self.dataset is None else f"{self.dataset}_loss")

    def read(self, metrics: Mapping[str, Any], rows: Rows) -> float:
        """Its value in an evaluation of `rows`. Several datasets' losses give their mean."""
        weights = {f"eval_{self.name}": 1}
        if self.name == "loss" and None not in rows:
            weights = {f"eval_{name}_loss": len(some) for name, some in rows.items()}
        if missing := [key for key in weights if metrics.get(key) is None]:
            raise CannotTune(f"an evaluation reports no {missing[0]}")
        return sum(float(metrics[key]) * n for key, n in weights.items()) / sum(weights.values())


def split(trainer: Any, metric: Metric) -> tuple[Rows, Rows]:
    """The last rows, which choose, and the first rows, which check the choice."""
    datasets = trainer.eval_dataset
    if datasets is None or (isinstance(datasets, dict) and not datasets):
        raise CannotTune("the Trainer has no eval_dataset")
    if metric.is_loss and hasattr(trainer, "reward_funcs"):
        raise CannotTune(
            "an online trainer's loss does not say which weights are better, and "
            'metric_for_best_model names no other metric, such as "reward"'
        )
    if not isinstance(datasets, dict):
        datasets = {None: datasets}
    elif metric.name != "loss":
        # TRL's own metrics name no dataset, so the last dataset's values replace the others'.
        name = [*datasets][-1] if metric.dataset is None else metric.dataset
        datasets = {name: datasets[name]}
    choosing, checking = {}, {}
    for name, dataset in datasets.items():
        label = "eval_dataset" if name is None else f"eval_dataset[{name!r}]"
        if isinstance(dataset, IterableDataset) or not has_length(dataset):
            raise CannotTune(f"{label} is a stream or has no length, so it cannot be split")
        size = len(dataset)
        if not (count := shipping.tuning_examples(size)):
            raise CannotTune(f"{label} has {size} example(s), too few to choose and to check")
        count = min(count, max(1, shipping.MAX_TUNING_EXAMPLES // len(datasets)))
        others = min(size - count, max(1, MAX_CHECKING_EXAMPLES // len(datasets)))
        choosing[name], checking[name] = [*range(size - count, size)], [*range(others)]
    return choosing, checking


def select(datasets: Any, rows: Rows) -> Any:
    """An `eval_dataset` like `datasets` that has only `rows`."""
    if None in rows:
        return _subset(datasets, rows[None])
    return {name: _subset(datasets[name], some) for name, some in rows.items()}


def example_count(rows: Rows) -> int:
    return sum(map(len, rows.values()))


def _subset(dataset: Any, rows: list[int]) -> Any:
    """A Hugging Face dataset stays one, because Trainers treat its columns in their own way."""
    return dataset.select(rows) if hasattr(dataset, "column_names") else Subset(dataset, rows)
