"""The end of `fit`: choosing the weights to ship, by the module's own validation."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from scale_bema.averaging.choice import Choice
from scale_bema.errors import InputError
from scale_bema.hook import BEMA, shipping, tuning
from scale_bema.parallel import ranks
from scale_bema.text import printable

_STRIDE = 4
"""Every fourth batch chooses, and the others check."""

Batches = list[list[Any]]
"""This rank's, for each validation loader."""


class Metric(NamedTuple):
    name: str
    maximize: bool


def ship(trainer: Trainer, bema: BEMA, folder: Path, metric: Metric | None) -> list[str]:
    """Write `tuned/`, or else `power/`, and return the closing lines. Every rank calls it."""
    try:
        if why := shipping.why_not_tune(folder):
            raise InputError(why)
        with isolate_rng():
            outcome = _tune(trainer, bema, metric)
    except (InputError, tuning.NoFiniteScore) as reason:  # raised on all ranks
        return shipping.ship_untuned(bema, folder, str(reason).rstrip("."), None, checked=False)
    scores = outcome.unseen["bema"], outcome.unseen["live"]
    warning = shipping.bema_warning(folder, *scores, outcome.metric, maximize=outcome.maximize)
    lines = shipping.ship_tuned(bema, folder, outcome, None, "the module's own weights")
    return [f"Warning: {warning}", *lines] if warning else lines


def _tune(trainer: Trainer, bema: BEMA, metric: Metric | None) -> shipping.Outcome:
    choosing, checking = _split(trainer)
    barrier = ranks.StoreBarrier()

    def validate(choice: Choice, batches: Batches) -> dict[str, Any]:
        failure = None
        try:
            with bema.swapped(choice), _isolated_loop(trainer, batches) as loop:
                loop.run()
                logged = dict(trainer.callback_metrics)
        except Exception as error:
            failure = error
        if not barrier.arrive(wait=failure is not None) and failure:
            raise failure  # the other ranks wait for this one in a collective
        with ranks.raise_on_all_ranks():
            if failure:
                message = printable(str(failure)[:300])
                raise InputError(f"validation raised {type(failure).__name__}: {message}")
        return logged

    live = validate(Choice("live"), checking)
    name, maximize = _choose_metric(trainer, metric, ranks.broadcast_object([*live]))

    def mean(logged: dict[str, Any]) -> float:
        """Over the ranks that logged it, since a module need not pass `sync_dist`."""
        total, count = ranks.all_reduce_sum([float(logged.get(name, 0)), name in logged])
        return ranks.broadcast_object(total / count if count else math.nan)

    found = tuning.tune(
        bema.averages,
        bema.progress,
        lambda choice: mean(validate(choice, choosing)),
        maximize=maximize,
    )
    unseen = {"live": mean(live)}
    for label, choice in (("bema", Choice()), ("tuned", found.best)):
        unseen[label] = mean(live if choice == Choice("live") else validate(choice, checking))
    counts = [sum(map(extract_batch_size, chain(*part))) for part in (choosing, checking)]
    chose, checked = map(int, ranks.all_reduce_sum(counts))
    return shipping.Outcome(found, bema.step, chose, checked, unseen, name, maximize)


def named_metric(trainer: Trainer, name: str, mode: str | None) -> Metric:
    """Never guess the direction of a score: the wrong one would ship the worst weights."""
    if mode is not None:
        return Metric(name, mode == "max")
    if watched := next((metric for metric in _watched(trainer) if metric.name == name), None):
        return watched
    if "loss" not in name.lower():
        raise InputError(f'Give BEMACallback mode="min" or mode="max" for monitor={name!r}.')
    return Metric(name, False)


def _watched(trainer: Any) -> list[Metric]:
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
    raise InputError(
        f"validation logs {', '.join(logged) or 'nothing'}, and no "
        f"{given.name if given else 'loss'}. Name a logged metric in BEMACallback's `monitor`"
    )


def _split(trainer: Any) -> tuple[Batches, Batches]:
    """The batches that choose and those that check. Read once, so all candidates get the same."""
    if not trainer.enable_validation:
        raise InputError("the run has no validation")
    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None:  # it has not validated yet
        loop.setup_data()
    loaders, choosing, checking = loop._combined_loader.flattened, [], []
    examples = _STRIDE * shipping.MAX_TUNING_EXAMPLES / ranks.world_size() / max(len(loaders), 1)
    for loader, limit in zip(loaders, loop.max_batches, strict=True):
        with ranks.raise_on_all_ranks(InputError, "reading the validation data"):
            batches = _read(islice(loader, None if limit == math.inf else limit), examples)
        # Under FSDP each batch is a collective, so all ranks need as many.
        [fewest] = ranks.all_reduce_max([-len(batches)])
        batches = batches[: -int(fewest)]
        if len(batches) < 2:
            raise InputError("the validation data has fewer than two batches on a rank")
        choosing.append(batches[::_STRIDE])
        checking.append([batch for index, batch in enumerate(batches) if index % _STRIDE])
    return choosing, checking


def _read(loader: Iterator[Any], examples: float) -> list[Any]:
    """The first batches. A lone one is cut in two, if it is made of tensors with a row each."""
    batches = []
    for batch in loader:
        batches.append(batch)
        examples -= extract_batch_size(batch)
        if examples <= 0 and len(batches) >= _STRIDE:
            break
    if len(batches) == 1 and (size := extract_batch_size(batches[0])) > 1:
        leaves, tree = pytree.tree_flatten(batches[0])
        if all(torch.is_tensor(leaf) and leaf.shape[:1] == (size,) for leaf in leaves):
            cut = shipping.tuning_examples(size)
            halves = slice(cut), slice(cut, None)
            return [pytree.tree_unflatten([t[rows] for t in leaves], tree) for rows in halves]
    return batches


@contextmanager
def _isolated_loop(trainer: Any, batches: Batches) -> Iterator[Any]:
    """A validation loop over `batches`, of which no callback, logger or checkpoint learns."""
    usual = trainer.fit_loop.epoch_loop.val_loop
    loop = type(usual)(trainer, usual._trainer_fn, usual._stage, False, usual.inference_mode)
    data = usual._combined_loader
    loop._combined_loader = type(data)(data.iterables, data._mode)
    # Each pass gets copies, because a `validation_step` may change its batch.
    loop._combined_loader.flattened = [
        DataLoader[Any](some, None, collate_fn=copy.deepcopy)  # type: ignore[arg-type]
        for some in batches
    ]
    loop._max_batches, loop.setup_data = [*map(len, batches)], lambda: None
    replacements = [
        (trainer.fit_loop.epoch_loop, "val_loop", loop),
        (trainer.state, "stage", usual._stage),
        (trainer, "callbacks", []),
        (trainer, "loggers", [DummyLogger()]),
        (trainer, "_logger_connector", type(trainer._logger_connector)(trainer)),
    ]
    with ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield loop
