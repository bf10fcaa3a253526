"""Reading a launch's tokenizer and data, on all ranks together.

`scale_bema.data` turns rows into tokens in one process. Here the ranks share that work through the
token cache, and a resumed run keeps its length limit and its held-out examples.
"""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from scale_bema import file_names
from scale_bema.checkpoint import claim
from scale_bema.data import Data, DataConfig
from scale_bema.data.cache import CacheUnusable, load_cached
from scale_bema.data.held_out import Earlier
from scale_bema.data.loader import WEIGHTED, Heartbeat, Loader
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.train import model
from scale_bema.train.checkpoints import Resume, how_to_change_data
from scale_bema.train.config import RunConfig
from scale_bema.train.preemption import Interrupted, StopSignals
from scale_bema.train.run_name import output_dir

T = TypeVar("T")
HEARTBEAT_SECONDS = 0.5


class _RankFailed(Exception):
    """Loading has failed on some rank, so all ranks stop loading."""


def read_data(
    config: RunConfig,
    model_config: Any,
    resume: Resume,
    signals: StopSignals,
    say: Callable[[str], None],
) -> tuple[Any, Data, DataConfig]:
    """The tokenizer, data and data settings of a new or resumed run. A collective.

    After a stop signal it marks the run's folder as stopped, and raises `Interrupted`.
    """
    with ranks.raise_on_all_ranks(InputError, "Reading the tokenizer"):
        tokenizer = model.model_tokenizer(config.model)
    positions = model.max_positions(model_config)

    def load(settings: DataConfig, earlier: Earlier | None = None) -> Data:
        loader = Loader(settings, tokenizer, positions, earlier)
        return _load_in_turns(loader, signals, say).weighted(settings)

    try:
        data, settings = _load_for_resume(resume, config.data, load)
    except Interrupted:
        folder = output_dir(config)
        # Without its config file, the next launch would not recognise the folder as a run's.
        if ranks.broadcast_object(not (folder / file_names.CONFIG).exists()):
            claim.write_text(folder / file_names.CONFIG, claim.CONFIG_HEADER)
        claim.write_text(folder / file_names.STOPPED, "")
        say("Stopped while reading the data. The same command goes on from here.")
        raise
    if settings != config.data:
        say(f"data.max_length stays {settings.max_length:,}, as in the checkpoint's run.")
    first = ranks.broadcast_object(data.identity)
    with ranks.raise_on_all_ranks():
        if data.identity != first:
            raise InputError(f"Rank {ranks.rank()} has read other data than rank 0.")
    return tokenizer, data, settings


def _load_for_resume(
    resume: Resume, given: DataConfig, load: Callable[..., Data]
) -> tuple[Data, DataConfig]:
    """The data, and the settings with which it was read.

    The checkpoint's own data keeps that run's `max_length`, and new data under `--resume_from` does
    not. Either way, the rows that the run held out stay held out.
    """
    if not resume.saved:
        return load(given), given
    record = resume.saved.run
    earlier = Earlier(record.data.partition(WEIGHTED)[0], record.held_out_rows)
    as_before = replace(given, max_length=given.max_length or resume.max_length())
    try:
        data = load(as_before)  # A run that never changed its data finds its split in the cache.
        if data.fingerprint != record.data:
            data = load(as_before, earlier)
        if resume.own or data.fingerprint == record.data:
            return data, as_before
    except InputError as error:
        if resume.own:
            raise InputError(f"{error} {how_to_change_data(resume.saved)}") from error
    return load(given, earlier), given


def _load_in_turns(loader: Loader, signals: StopSignals, say: Callable[[str], None]) -> Data:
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
                _run_with_heartbeat(partial(from_cache, my_turn), signals)
            return loaded[0]
        except CacheUnusable as error:
            say(str(error))
    return _run_with_heartbeat(loader.load_in_memory, signals)


def _run_with_heartbeat(load: Callable[[Heartbeat], T], signals: StopSignals) -> T:
    """Run `load(heartbeat)`, which may take hours on one rank and no time on another.

    `load` calls `heartbeat` often, which joins an all-reduce twice a second. Ranks that are done
    wait in the same all-reduce. So no collective times out, and an error or a signal on one rank
    soon ends the work of all.
    """
    due = time.monotonic() + HEARTBEAT_SECONDS

    def any_rank_working(*, working: bool, failed: bool = False) -> bool:
        nonlocal due
        busy, failures, stop = ranks.all_reduce_sum([working, failed, signals.received])
        if stop:
            raise Interrupted
        if failures:
            raise _RankFailed
        due = time.monotonic() + HEARTBEAT_SECONDS
        return bool(busy)

    def heartbeat() -> None:
        if time.monotonic() > due:
            any_rank_working(working=True)

    error = None
    with suppress(_RankFailed):
        try:
            data = load(heartbeat)
        except (Interrupted, _RankFailed):
            raise
        except Exception as raised:
            error = raised
        while any_rank_working(working=False, failed=error is not None):
            pass
    with ranks.raise_on_all_ranks(InputError, "Reading the data"):
        if error:
            raise error
    return data
