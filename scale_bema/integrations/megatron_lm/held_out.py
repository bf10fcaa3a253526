"""Megatron's validation batches, recorded so that other weights can be evaluated on them too.

They stay in host memory. Under `--reset-attention-mask`, a sample has a mask of seq_length² bytes.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from megatron.core import rerun_state_machine, timers
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import global_vars
from torch.utils import _pytree as pytree

from scale_bema.averaging.average_set import Choice
from scale_bema.hook import BEMA, reporting
from scale_bema.hook.finish import HeldOut, Score, mean
from scale_bema.integrations.common import temporarily
from scale_bema.parallel import ranks


@dataclass(frozen=True)
class ValidationBatches:
    """What one call of Megatron's `evaluate` read on this rank, or some of its iterations."""

    evaluate: Callable[..., Any]
    arguments: Mapping[str, Any]
    """Those of the call, with a `_Recorder` in place of each data iterator."""
    iterations: Sequence[int]
    counters: Any
    """The object in which Megatron counts the consumed validation samples."""

    @classmethod
    def record(
        cls, counters: Any, evaluate: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple["ValidationBatches", Any]:
        """Make the call as Megatron asked for it. Also returns its result."""
        arguments = inspect.signature(evaluate).bind(*args, **kwargs).arguments
        arguments["data_iterator"] = _each(_Recorder, arguments["data_iterator"])
        if arguments.get("eval_iters") is None:
            arguments["eval_iters"] = global_vars.get_run_config().validation.eval_iters
        iterators = _each(RerunDataIterator, arguments["data_iterator"])
        result = evaluate(**arguments | {"data_iterator": iterators})
        _each(_Recorder.release, arguments["data_iterator"])
        return cls(evaluate, arguments, range(arguments["eval_iters"]), counters), result

    def only(self, iterations: Sequence[int]) -> "ValidationBatches":
        return replace(self, iterations=iterations)

    def loss(self) -> float:
        """Evaluate the weights that the model holds now. Megatron's callbacks do not hear of it."""
        quiet = dict.fromkeys(
            ["process_non_loss_data_func", "non_loss_data_func", "callback_manager", "verbose"]
        )
        data = {
            "data_iterator": _each(self._replay, self.arguments["data_iterator"]),
            "eval_iters": len(self.iterations),
        }
        with _uncounted(self.counters), _unlogged():
            losses, *_ = self.evaluate(**{**self.arguments, **quiet, **data})
        return loss_on_all_ranks(losses)

    def _replay(self, recorder: "_Recorder") -> Any:
        """An iterator over copies of the micro-batches of `iterations`."""
        size = math.ceil(len(recorder.batches) / self.arguments["eval_iters"])
        batches = chain(*(recorder.batches[i * size : (i + 1) * size] for i in self.iterations))
        return RerunDataIterator(pytree.tree_map(_copy, batch) for batch in batches)


class Validation:
    """One of Megatron's validations, and the loss of the live and the averaged weights on it.

    Every rank makes one, outside any swap.
    """

    def __init__(
        self,
        bema: BEMA,
        iteration: int,
        sets: Sequence[ValidationBatches],
        known: dict[Choice, list[float]],
    ) -> None:
        """`known` has the loss on each set of the weights that Megatron evaluated itself."""
        self._bema, self.iteration, self._sets, self._known = bema, iteration, sets, known
        self.choices = reporting.reported(bema)

    def loss(self, choice: Choice) -> float:
        """Each validation set counts by its number of batches."""
        by_set = zip(self._by_set(choice), self._sets, strict=True)
        return mean([Score(loss, len(batches.iterations)) for loss, batches in by_set])

    def metrics(self) -> dict[str, float]:
        """By the trainer's tags. Each of several sets also gets tags with Megatron's suffix."""
        values = {f"eval/{name}/loss": self.loss(choice) for name, choice in self.choices.items()}
        if len(self._sets) > 1:
            labels = global_vars.get_args().validation_set_names or range(len(self._sets))
            for name, choice in self.choices.items():
                for label, loss in zip(labels, self._by_set(choice), strict=False):
                    values[f"eval-{label}/{name}/loss"] = loss
        return values

    def held_out(self, examples: int | None, other: "Validation | None") -> HeldOut:
        """Its iterations as units. A single one cannot be split, so that of `other` joins it."""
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


def reported_loss(losses: Mapping[str, Any] | None) -> Any:
    """The "lm loss", or else the first one reported. Only the last pipeline stage has any."""
    return losses.get("lm loss", next(iter(losses.values()))) if losses else None


def loss_on_all_ranks(losses: Mapping[str, Any] | None) -> float:
    return losses_on_all_ranks([reported_loss(losses)])[0]


def losses_on_all_ranks(mine: Sequence[Any]) -> list[float]:
    """The mean of each loss over the ranks that have it."""
    pairs = [(0.0, 0) if loss is None else (float(loss), 1) for loss in mine]
    sums = ranks.all_reduce_sum([value for pair in pairs for value in pair])
    return [
        total / count if count else math.nan
        for total, count in zip(sums[::2], sums[1::2], strict=True)
    ]


class _Recorder:
    """An iterator that keeps what it yields."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.batches: list[Any] = []

    def __next__(self) -> Any:
        batch = next(self._source)
        before = pytree.tree_leaves(self.batches[-1]) if self.batches else []
        leaves, structure = pytree.tree_flatten(batch)
        # Each sample has an attention mask of seq_length² bytes, and most often the same one.
        kept = [next((old for old in before if _same(old, new)), _copy(new)) for new in leaves]
        self.batches.append(pytree.tree_unflatten(kept, structure))
        return batch

    def release(self) -> None:
        """Let go of the data loader, so that its workers end with the run.

        Under `--exit-signal-handler` they ignore the SIGTERM that an exiting Python waits on.
        """
        self._source = None


@contextmanager
def _uncounted(counters: Any) -> Iterator[None]:
    """Keep an evaluation from moving the data position, or from stopping at the time limit."""
    with (
        temporarily(counters, consumed_valid_samples=counters.consumed_valid_samples),
        temporarily(global_vars.get_run_config().train, exit_duration_in_mins=None),  # in 0.21
        temporarily(global_vars.get_args(), exit_duration_in_mins=None),  # in 0.20
    ):
        yield


@contextmanager
def _unlogged() -> Iterator[None]:
    """Silence the four lines that each evaluation logs, since tuning makes dozens of them."""
    loggers = [logging.getLogger(module.__name__) for module in (rerun_state_machine, timers)]
    for logger in loggers:
        logger.addFilter(_is_error)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _each(function: Callable[[Any], Any], iterators: Any) -> Any:
    """A rank that reads no data has None, and one in a virtual pipeline has a list."""
    if isinstance(iterators, list):
        return [_each(function, iterator) for iterator in iterators]
    return None if iterators is None else function(iterators)


def _copy(value: Any) -> Any:
    """A forward step may change its batch in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _same(a: Any, b: Any) -> bool:
    tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return tensors and (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
