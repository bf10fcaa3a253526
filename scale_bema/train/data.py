"""A launch's tokenizer and data, read by all ranks together."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from scale_bema import file_names
from scale_bema.checkpoint import claim
from scale_bema.data import Data, DataConfig
from scale_bema.data.cache import CacheUnusable, load_cached
from scale_bema.data.examples import WEIGHTED, Heartbeat, Loader
from scale_bema.data.held_out import Earlier
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.train import model
from scale_bema.train.checkpoints import Resume, how_to_change_data
from scale_bema.train.config import RunConfig
from scale_bema.train.evaluation import Interrupted
from scale_bema.train.preemption import StopSignals
from scale_bema.train.resolve import output_dir

T = TypeVar("T")
PULSE_SECONDS = 0.5


def read_data(
    config: RunConfig,
    model_config: Any,
    start: Resume,
    signals: StopSignals,
    say: Callable[[str], None],
) -> tuple[Any, Data, DataConfig]:
    """The tokenizer, data and data settings of a run that goes on from `start`. A collective.

    After a stop signal it marks the run's folder as stopped, and raises `Interrupted`.
    """
    with ranks.raise_on_all_ranks(InputError, "Reading the tokenizer"):
        tokenizer = model.model_tokenizer(config.model)
    positions = model.max_positions(model_config)

    def load(settings: DataConfig, earlier: Earlier | None = None) -> Data:
        loader = Loader(settings, tokenizer, positions, earlier)
        return _load(loader, signals, say).weighted(settings)

    try:
        data, settings = _continuing(start, config.data, load)
    except Interrupted:
        _mark_stopped(output_dir(config))
        say("Stopped while reading the data. The same command goes on from here.")
        raise
    if settings != config.data:
        say(f"data.max_length stays {settings.max_length:,}, as in the checkpoint's run.")
    first = ranks.broadcast_object(data.identity)
    with ranks.raise_on_all_ranks():
        if data.identity != first:
            raise InputError(f"Rank {ranks.rank()} has read other data than rank 0.")
    return tokenizer, data, settings


def _continuing(
    start: Resume, given: DataConfig, load: Callable[..., Data]
) -> tuple[Data, DataConfig]:
    """The same data keeps the checkpoint's length. Any data keeps what it held out, if it can."""
    if not start.saved:
        return load(given), given
    record = start.saved.run
    earlier = Earlier(record.data.partition(WEIGHTED)[0], record.held_out_rows)
    as_before = replace(given, max_length=given.max_length or start.max_length())
    try:
        data = load(as_before)  # A run that never changed its data finds its split in the cache.
        if data.fingerprint != record.data:
            data = load(as_before, earlier)
        if start.own or data.fingerprint == record.data:
            return data, as_before
    except InputError as error:
        if start.own:
            raise InputError(f"{error} {how_to_change_data(start.saved)}") from error
    return load(given, earlier), given


def _load(loader: Loader, signals: StopSignals, say: Callable[[str], None]) -> Data:
    """Rank 0 fills the cache, then one rank on each host that does not see it. Then all read."""
    loaded: list[Data] = []

    def from_cache(my_turn: bool, heartbeat: Heartbeat) -> None:
        if my_turn and not loaded:
            loaded.append(load_cached(loader, heartbeat, say))

    if loader.config.uses_cache:
        hosts = ranks.broadcast_object(ranks.gather_object(socket.gethostname()))
        leads_host = hosts.index(hosts[ranks.rank()]) == ranks.rank()
        try:
            for my_turn in (ranks.rank() == 0, leads_host, True):
                _on_all_ranks(partial(from_cache, my_turn), signals)
            return loaded[0]
        except CacheUnusable as error:
            say(str(error))
    return _on_all_ranks(loader.load_in_memory, signals)


def _mark_stopped(folder: Path) -> None:
    # Without its config file, the next launch would not take the folder for this trainer's.
    if ranks.broadcast_object(not (folder / file_names.CONFIG).exists()):
        claim.write_text(folder / file_names.CONFIG, claim.CONFIG_HEADER)
    claim.write_text(folder / file_names.STOPPED, "")


class _RankFailed(Exception):
    pass


def _on_all_ranks(load: Callable[[Heartbeat], T], signals: StopSignals) -> T:
    """Run `load(heartbeat)`, which may take hours on one rank and no time on another.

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

    def heartbeat() -> None:
        if time.monotonic() > due:
            meet(working=True)

    error = None
    with suppress(_RankFailed):
        try:
            data = load(heartbeat)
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
