"""A launch's tokenizer and data, read by all ranks together."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.data import Data
from scale_bema.data.cache.cached import CacheUnusable, load_cached
from scale_bema.data.loader import Loader
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.run_folder import claim
from scale_bema.train import model
from scale_bema.train.config import RunConfig
from scale_bema.train.evaluation import Interrupted
from scale_bema.train.preemption import StopSignals
from scale_bema.train.resolve import output_dir
from scale_bema.train.resume import Resume

PULSE_SECONDS = 0.5


def read_data(
    config: RunConfig,
    model_config: Any,
    start: Resume,
    signals: StopSignals,
    say: Callable[[str], None],
) -> tuple[Any, Data]:
    """The tokenizer and the data of a run that goes on from `start`. Every rank calls it.

    After a stop signal it marks the run's folder as stopped, and raises `Interrupted`.
    """
    with ranks.raise_on_all_ranks(InputError, "Reading the tokenizer"):
        tokenizer = model.model_tokenizer(config.model)
    given = config.data, tokenizer, model.max_positions(model_config)

    def load(kind: type[Loader]) -> Data:
        if config.data.uses_cache:
            try:
                return _on_all_ranks(partial(load_cached, kind, *given, say=say), signals)
            except CacheUnusable as error:
                say(str(error))
        return _on_all_ranks(lambda pulse: kind(*given, pulse=pulse).load(), signals)

    try:
        data = load(Loader).weighted(config.data)
    except Interrupted:
        _mark_stopped(output_dir(config))
        say("Stopped while reading the data. The same command goes on from here.")
        raise
    first = ranks.broadcast_object(data.identity)
    with ranks.raise_on_all_ranks():
        if data.identity != first:
            raise InputError(f"Rank {ranks.rank()} has read other data than rank 0.")
    return tokenizer, data


def _mark_stopped(folder: Path) -> None:
    # Without its config file, the next launch would not take the folder for this trainer's.
    if ranks.broadcast_object(not (folder / file_names.CONFIG).exists()):
        claim.write_text(folder / file_names.CONFIG, claim.CONFIG_HEADER)
    claim.write_text(folder / file_names.STOPPED, "")


class _RankFailed(Exception):
    pass


def _on_all_ranks(load: Callable[..., Data], signals: StopSignals) -> Data:
    """Run `load(pulse=...)`, which may take hours on one rank and no time on another.

    The ranks meet twice a second until all are done. So no collective runs into its timeout, and
    an error or a signal on one rank soon ends the work of all.
    """
    due = time.monotonic() + PULSE_SECONDS

    def meet(*, working: bool, failed: bool = False) -> bool:
        nonlocal due
        busy, failures, stop = ranks.all_reduce_sum([working, failed, signals.received])
        if stop:
            raise Interrupted
        if failures:
            raise _RankFailed
        due = time.monotonic() + PULSE_SECONDS
        return bool(busy)

    def pulse() -> None:
        if time.monotonic() > due:
            meet(working=True)

    error = None
    with suppress(_RankFailed):
        try:
            data = load(pulse=pulse)
        except (Interrupted, _RankFailed):
            raise
        except Exception as raised:
            error = raised
        while meet(working=False, failed=error is not None):
            pass
    with ranks.raise_on_all_ranks(InputError, "Reading the data"):
        if error:
            raise error
    return data
