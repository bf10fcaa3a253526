"""Scoring the module on a sample of its validation data, by its own `validation_step`."""

import copy
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from scale_bema.errors import InputError
from scale_bema.hook import BEMA
from scale_bema.hook.finish import (
    MAX_SELECTION_EXAMPLES,
    MAX_TEST_EXAMPLES,
    TEST_GROUPS,
    CannotScore,
    HeldOut,
    Score,
)
from scale_bema.integrations.common import errors_as_cannot_score, temporarily
from scale_bema.parallel import ranks

_ENOUGH_BATCHES = TEST_GROUPS * 5 // 4
"""Enough to leave the test split a batch for each of its groups."""
_FEWEST_SELECTION_BATCHES = _ENOUGH_BATCHES - TEST_GROUPS
"""Even if batches are large, since one batch of sorted data may hold a single class."""


class _Batch(NamedTuple):
    data: Any
    examples: int


Batches = list[list[_Batch]]
"""This rank's batches, in one list for each validation loader."""


class Metric(NamedTuple):
    name: str
    maximize: bool


def held_out_of(trainer: Trainer, bema: BEMA, metric: Metric | None) -> HeldOut:
    """A sample of the validation data, or `CannotScore` with the reason. Every rank calls it."""
    barrier = ranks.StoreBarrier()

    def validate(some: Batches) -> dict[str, Any]:
        with errors_as_cannot_score(barrier), _isolated_loop(trainer, some) as loop:
            loop.run()
            return dict(trainer.callback_metrics)

    batches = _sample(trainer)
    # A short pass shows which metrics the module logs. The swap puts back its buffers.
    with bema.swapped("live"):
        logged = validate([own[::5] for own in batches])
    name, maximize = _choose_metric(trainer, metric, ranks.broadcast_object([*logged]))

    # Each unit has batches of every loader, since the metric may need them all.
    units = min(map(len, batches))

    def score(chosen: Sequence[int]) -> Score:
        """The mean over the ranks that logged it, since a module need not pass `sync_dist`."""
        some = [[batch for unit in chosen for batch in own[unit::units]] for own in batches]
        logged = validate(some)
        total, count = ranks.all_reduce_sum([float(logged.get(name, 0)), name in logged])
        return ranks.broadcast_object(Score(total / count if count else math.nan, _examples(some)))

    size, is_mean = _examples(batches) / units, "loss" in name.lower()
    selection = min(size * units / 4, max(MAX_SELECTION_EXAMPLES, size * _FEWEST_SELECTION_BATCHES))
    return HeldOut(
        units,
        score,
        unit_examples=size,
        metric=name,
        maximize=maximize,
        is_mean=is_mean,
        selection_examples=math.ceil(selection),
    )


def _examples(batches: Batches) -> float:
    """How many the batches of all ranks hold together."""
    return ranks.all_reduce_sum([sum(batch.examples for batch in chain(*batches))])[0]


def named_metric(trainer: Trainer, name: str, mode: str | None) -> Metric:
    """The user's `monitor`. Its direction is never guessed: the wrong one ships the worst."""
    if mode is not None:
        return Metric(name, mode == "max")
    if watched := next((metric for metric in _watched(trainer) if metric.name == name), None):
        return watched
    if "loss" not in name.lower():
        raise InputError(f'Give BEMACallback mode="min" or mode="max" for monitor={name!r}.')
    return Metric(name, False)


def _watched(trainer: Any) -> list[Metric]:
    """The metrics that ModelCheckpoint and EarlyStopping monitor."""
    watchers = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
    return [Metric(w.monitor, w.mode == "max") for w in watchers if getattr(w, "monitor", "")]


def _choose_metric(trainer: Trainer, given: Metric | None, logged: list[str]) -> Metric:
    candidates = _watched(trainer)
    # The shortest name, so that val_loss goes before its terms, such as val_kl_loss.
    candidates += [
        Metric(name, False) for name in sorted(logged, key=len) if "loss" in name.lower()
    ]
    for metric in [given] if given else candidates:
        if metric.name in logged:
            return metric
    raise CannotScore(
        f"validation logs {', '.join(logged) or 'nothing'}, and no "
        f"{given.name if given else 'loss'}. Name a logged metric in BEMACallback's `monitor`"
    )


def _sample(trainer: Any) -> Batches:
    """Batches from all over each loader. They are read once, so all candidates get the same."""
    if not trainer.enable_validation:
        raise CannotScore("the run has no validation")
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None:  # it has not validated yet
        loop.setup_data()
    loaders, samples = loop._combined_loader.flattened, []
    for loader, limit in zip(loaders, loop.max_batches, strict=True):
        examples = (MAX_SELECTION_EXAMPLES + MAX_TEST_EXAMPLES) / ranks.world_size() / len(loaders)
        count = None if limit == math.inf else limit
        with ranks.raise_on_all_ranks(CannotScore, "reading the validation data"):
            if _is_plain(loader):
                batches = _random_rows(loader, count, examples)
            else:
                batches = _random_batches(islice(loader, count), examples)
        # Under FSDP each batch is a collective, so all ranks need as many.
        fewest = -int(ranks.all_reduce_max([-len(batches)])[0])
        samples.append(batches[:fewest])
    if not (samples and all(samples)):
        raise CannotScore("a validation loader is empty")
    return samples


def _is_plain(loader: Any) -> bool:
    """Whether its batches are nothing but rows of its dataset, which may be grouped otherwise."""
    return (
        getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        and type(loader.batch_sampler) is BatchSampler
        and not isinstance(loader.dataset, IterableDataset)
        and loader.worker_init_fn is None  # or the rows may be readable in its workers only
    )


def _random_rows(loader: DataLoader, batches: int | None, examples: float) -> list[_Batch]:
    """New batches of rows in a random order, so that each stands for all of a sorted dataset."""
    sampler: Any = loader.batch_sampler
    rows = [*chain(*islice(sampler, batches))]
    random.Random(0).shuffle(rows)
    size = sampler.batch_size
    if not sampler.drop_last:  # which would say that the module needs full batches
        size = min(size, len(rows) or 1, max(2, int(min(len(rows), examples)) // _ENOUGH_BATCHES))
    rows = rows[: size * max(math.ceil(examples / size), _ENOUGH_BATCHES)]
    equal = DataLoader(
        loader.dataset, size, sampler=rows, collate_fn=loader.collate_fn, drop_last=True
    )
    return [_Batch(data, size) for data in equal]


def _random_batches(loader: Iterable[Any], examples: float) -> list[_Batch]:
    """A reservoir sample in the loader's order, for a stream or a loader with its own batching."""
    kept: list[tuple[int, _Batch]] = []
    shuffler = random.Random(0)
    for seen, data in enumerate(loader):
        if examples > 0 or len(kept) < _ENOUGH_BATCHES:
            kept.append((seen, _copied(data)))
            examples -= kept[-1][1].examples
        elif (place := shuffler.randrange(seen + 1)) < len(kept):
            kept[place] = seen, _copied(data)
    return [batch for _, batch in sorted(kept)]


def _copied(data: Any) -> _Batch:
    """A stream may refill its tensors, and each tensor from a worker keeps a file open."""
    try:
        examples = extract_batch_size(data)
    except MisconfigurationException:  # it has no tensor
        examples = 1
    return _Batch(copy.deepcopy(data), examples)


@contextmanager
def _isolated_loop(trainer: Any, batches: Batches) -> Iterator[Any]:
    """A validation loop over `batches`, of which no callback, logger or checkpoint learns."""
    usual = trainer.fit_loop.epoch_loop.val_loop
    loop = type(usual)(trainer, usual._trainer_fn, usual._stage, False, usual.inference_mode)
    data = usual._combined_loader
    loop._combined_loader = type(data)(data.iterables, data._mode)
    # Each pass gets copies, because a `validation_step` may change its batch.
    loop._combined_loader.flattened = [
        DataLoader[Any](some, None, collate_fn=lambda batch: copy.deepcopy(batch.data))  # type: ignore
        for some in batches
    ]
    loop._max_batches, loop.setup_data = [*map(len, batches)], lambda: None
    connector = type(trainer._logger_connector)(trainer)
    with (
        temporarily(trainer.fit_loop.epoch_loop, val_loop=loop),
        temporarily(trainer.state, stage=usual._stage),
        temporarily(trainer, callbacks=[], loggers=[DummyLogger()], _logger_connector=connector),
    ):
        yield loop
