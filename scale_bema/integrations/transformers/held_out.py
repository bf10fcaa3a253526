"""Scoring the model on some rows of a Trainer's `eval_dataset`, by the Trainer's own metric."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset
from transformers.trainer_utils import has_length

from scale_bema.hook.finish import CannotScore, HeldOut, Score
from scale_bema.hook.reporting import heartbeat
from scale_bema.integrations.common import errors_as_cannot_score, temporarily
from scale_bema.integrations.transformers.evaluation import Evaluation
from scale_bema.parallel import ranks

Rows = dict[str | None, list[int]]
"""Row numbers in each eval dataset. An `eval_dataset` that is no dict has the name None."""


def held_out_of(trainer: Any, evaluation: Evaluation, *, bema_metrics: bool) -> HeldOut:
    """The `eval_dataset`, with a row as the unit. Raises `CannotScore` if it cannot serve.

    Every rank calls it. `bema_metrics` says whether evaluations report `eval_bema_*` metrics.
    """
    metric = _Metric.of(trainer, bema_metrics=bema_metrics)
    with ranks.raise_on_all_ranks(CannotScore, "reading eval_dataset"):
        sizes = _sizes(trainer, metric)
    sizes_on_rank_0 = ranks.broadcast_object(sizes)
    with ranks.raise_on_all_ranks():
        if sizes != sizes_on_rank_0:
            raise CannotScore("the ranks' eval datasets differ in length")
    scorer = _Scorer(trainer, evaluation, metric, sizes)
    held_out = HeldOut(
        sum(sizes.values()),
        scorer.score,
        metric=metric.name,
        maximize=metric.maximize,
        is_mean=metric.is_loss,
    )
    splits = held_out.splits()
    scorer.rehearse([splits.selection, *splits.test_groups])
    return held_out


@dataclass(frozen=True)
class _Metric:
    """The Trainer's `metric_for_best_model`, or else its loss."""

    name: str
    """As the live weights report it, without `eval_`."""
    maximize: bool
    dataset: str | None
    """The one of several eval datasets that its name begins with, if any."""

    @classmethod
    def of(cls, trainer: Any, *, bema_metrics: bool) -> "_Metric":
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
            raise CannotScore(f"an evaluation reports no {missing[0]}")
        return sum(float(metrics[key]) * n for key, n in weights.items()) / sum(weights.values())


def _sizes(trainer: Any, metric: _Metric) -> dict[str | None, int]:
    """The length of each dataset that the metric covers."""
    datasets = trainer.eval_dataset
    if datasets is None or (isinstance(datasets, dict) and not datasets):
        raise CannotScore("the Trainer has no eval_dataset")
    if metric.is_loss and hasattr(trainer, "reward_funcs"):
        raise CannotScore(
            "an online trainer's loss does not say which weights are better, and "
            'metric_for_best_model names no other metric, such as "reward"'
        )
    if not isinstance(datasets, dict):
        datasets = {None: datasets}
    elif metric.name != "loss":
        # TRL's own metrics name no dataset, so the last dataset's values replace the others'.
        name = [*datasets][-1] if metric.dataset is None else metric.dataset
        datasets = {name: datasets[name]}
    for name, dataset in datasets.items():
        label = "eval_dataset" if name is None else f"eval_dataset[{name!r}]"
        if isinstance(dataset, IterableDataset) or not has_length(dataset):
            raise CannotScore(f"{label} is a stream or has no length, so it cannot be split")
        if not len(dataset):
            raise CannotScore(f"{label} is empty")
    return {name: len(dataset) for name, dataset in datasets.items()}


class _Scorer:
    """Evaluates some rows with the Trainer, which splits them over the ranks."""

    def __init__(
        self, trainer: Any, evaluation: Evaluation, metric: _Metric, sizes: Mapping[str | None, int]
    ) -> None:
        self._trainer, self._evaluation, self._metric = trainer, evaluation, metric
        self._sizes, self._barrier = sizes, ranks.StoreBarrier()

    def score(self, units: Sequence[int]) -> Score:
        """Rank 0's value, because `compute_metrics` may run on that rank only."""
        rows = self._rows(units)
        metrics = self._evaluate(rows, loss_only=self._metric.is_loss)
        with ranks.raise_on_all_ranks(CannotScore, f"reading {self._metric.name}"):
            value = self._metric.read(metrics, rows) if ranks.rank() == 0 else 0.0
        return Score(ranks.broadcast_object(value), len(units))

    def rehearse(self, parts: Sequence[Sequence[int]]) -> None:
        """If the run has not evaluated yet, give each batch to all ranks at once.

        A bad example then fails on all of them, and they can go on. If it failed on one, the others
        would wait in a collective, and the job could only be ended.
        """
        history = self._trainer.state.log_history
        evaluated = any(key.startswith("eval_") for entry in history for key in entry)
        if ranks.broadcast_object(evaluated) or ranks.world_size() == 1:
            return
        with (
            heartbeat("Checking eval_dataset", sum(map(len, parts))) as advance,
            self._evaluation.bema.swapped("live"),  # which puts back the random state
        ):
            for units in filter(None, parts):
                rows = {name: self._on_every_rank(some) for name, some in self._rows(units).items()}
                self._evaluate(rows, loss_only=True)
                advance(len(units))

    def _on_every_rank(self, rows: list[int]) -> list[int]:
        """`rows` in full batches, each repeated once for every rank."""
        size = self._trainer.args.eval_batch_size
        batches = [(rows[i : i + size] * size)[:size] for i in range(0, len(rows), size)]
        return [row for batch in batches for row in batch * ranks.world_size()]

    def _rows(self, units: Sequence[int]) -> Rows:
        """Units are numbered through all the datasets in turn."""
        rows, first = defaultdict(list), 0
        for name, size in self._sizes.items():
            for unit in units:
                if first <= unit < first + size:
                    rows[name].append(unit - first)
            first += size
        return dict(rows)

    def _evaluate(self, rows: Rows, *, loss_only: bool) -> dict[str, Any]:
        trainer = self._trainer
        with (
            errors_as_cannot_score(self._barrier),
            _isolated(trainer, _select(trainer.eval_dataset, rows), loss_only=loss_only),
        ):
            metrics = self._evaluation.once()
            read = getattr(trainer.callback_handler.eval_dataloader, "dataset", ())
        with ranks.raise_on_all_ranks():
            if has_length(read) and len(read) > sum(map(len, rows.values())):
                raise CannotScore("the Trainer evaluates other examples than its eval_dataset")
        return metrics


@contextmanager
def _isolated(trainer: Any, dataset: Any, *, loss_only: bool) -> Iterator[None]:
    """Inside, `trainer.evaluate()` reads `dataset`, and no callback or log learns of it.

    `dataset` is not passed to `evaluate`, because TRL would prepare it again, and a DPOTrainer with
    precomputed reference log-probs refuses that.
    """
    # TRL collects metrics and completions between two logs, and writes the completions out.
    collected = {name: getattr(trainer, name, None) for name in ("_metrics", "_logs")}
    with (
        _same_random_state(),
        temporarily(trainer, eval_dataset=dataset, control=copy.copy(trainer.control)),
        temporarily(trainer, log_completions=False, **copy.deepcopy(collected)),
        temporarily(trainer, compute_metrics=None if loss_only else trainer.compute_metrics),
        temporarily(trainer.state, log_history=[]),
        temporarily(trainer.callback_handler, callbacks=[], eval_dataloader=None),
        temporarily(trainer._memory_tracker, skip_memory_metrics=True),
        # With persistent workers, the Trainer keeps one loader whatever the dataset.
        temporarily(trainer.args, dataloader_persistent_workers=False, dataloader_drop_last=False),
    ):
        yield


@contextmanager
def _same_random_state() -> Iterator[None]:
    """Put back Python's and numpy's after each group of rows. The swap puts back torch's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _select(datasets: Any, rows: Rows) -> Any:
    """An `eval_dataset` like `datasets` that has only `rows`."""
    if None in rows:
        return _subset(datasets, rows[None])
    return {name: _subset(datasets[name], some) for name, some in rows.items()}


def _subset(dataset: Any, rows: list[int]) -> Any:
    """A Hugging Face dataset stays one, because Trainers treat its columns in their own way."""
    return dataset.select(rows) if hasattr(dataset, "column_names") else Subset(dataset, rows)
