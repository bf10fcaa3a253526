"""A run's data, read from the cache as it is needed."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from scale_bema.batches import Example
from scale_bema.data.cache.build import Builder, stored_examples
from scale_bema.data.cache.checked_file import CheckedFile, Damaged
from scale_bema.data.cache.order import StoredOrder
from scale_bema.data.cache.processes import forked
from scale_bema.data.config import DataConfig
from scale_bema.data.examples import Data
from scale_bema.data.loader import Loader
from scale_bema.data.store import ENTRY, Examples, ExampleStore
from scale_bema.errors import InputError, ScaleBemaError

T = TypeVar("T")


class CacheUnusable(ScaleBemaError):
    """The data can still be read without the cache."""


def load_cached(
    kind: type[Loader],
    config: DataConfig,
    tokenizer: Any,
    max_positions: int | None,
    *,
    pulse: Callable[[], None] = lambda: None,
    say: Callable[[str], None] = lambda text: None,
) -> Data:
    """What `kind` would load. `pulse` is called often meanwhile, and may raise to stop the work."""
    builder = partial(Builder, kind, config, tokenizer, max_positions)
    uncached = partial(kind, config, tokenizer, max_positions)
    data = _open(builder, pulse, say)
    healing = _Healing(data, builder, uncached)
    return replace(
        data,
        train=_Examples(healing, "train", range(len(data.train))),
        eval=_Examples(healing, "eval", range(len(data.eval))),
        places=_Places(lambda: healing.read(lambda data: dict(data.places))),
    )


def _open(
    builder: Callable[[], Builder], pulse: Callable[[], None], say: Callable[[str], None]
) -> Data:
    try:
        split, *tokens = map(CheckedFile, _build_in_a_child(builder, pulse, say))
        train, held_out = (
            ExampleStore(stored_examples(file).packed, split.array(role, ENTRY))
            for role, file in (("train", tokens[0]), ("eval", tokens[-1]))
        )
        places = _Places(partial(split.json, "places"))
        order = partial(StoredOrder, folder=split.path.parent)
        return Data(train, held_out, places=places, make_order=order, **split.json("data"))
    except (OSError, Damaged) as error:
        raise _unusable(error) from error


def _build_in_a_child(
    builder: Callable[[], Builder], pulse: Callable[[], None], say: Callable[[str], None]
) -> list[Path]:
    """A child can be stopped at any moment, even in a download, and takes its memory with it."""
    ours, theirs = Pipe(duplex=False)
    with ours, forked(partial(_build, builder, theirs)):
        theirs.close()
        while True:
            while not ours.poll(0.05):
                pulse()
            try:
                message = ours.recv()
            except EOFError:
                raise ScaleBemaError(
                    "The process that tokenises the data was killed. Is the host out of memory?"
                ) from None
            if isinstance(message, Exception):
                raise message
            if not isinstance(message, str):
                return message
            say(message)


def _build(builder: Callable[[], Builder], parent: Connection) -> None:
    try:
        try:
            parent.send(builder().build(parent.send))
        except Damaged as damage:  # In tokens of which a new split reads more than a launch does.
            damage.discard()
            parent.send(builder().build(parent.send))
    except InputError as error:
        parent.send(error)
    except BaseException as error:  # If it is not the cache's doing, it will come up again.
        parent.send(_unusable(error))


def _unusable(cause: BaseException) -> CacheUnusable:
    return CacheUnusable(
        f"The token cache (data.cache_dir) is not used, so each rank tokenises all data: {cause}."
    )


class _Healing:
    """Makes the data again when a read finds damage, which may be long after the launch."""

    def __init__(
        self, data: Data, builder: Callable[[], Builder], uncached: Callable[[], Loader]
    ) -> None:
        self._data, self._builder, self._uncached = data, builder, uncached

    def read(self, get: Callable[[Data], T]) -> T:
        for _ in ("the split", "the tokens"):  # One read may find damage in both.
            try:
                return get(self._data)
            except Damaged as damage:
                self._data = self._again(damage)
        return get(self._data)

    def _again(self, damage: Damaged) -> Data:
        try:
            damage.discard()
            data = _open(self._builder, pulse=lambda: None, say=lambda text: None)
        except (OSError, CacheUnusable) as error:
            warnings.warn(f"{damage}, so the tokens are kept in memory: {error}", stacklevel=1)
            data = self._uncached().load()
        if data.identity != self._data.identity:
            raise InputError(f"{damage}, and the data has changed since this launch began.")
        return data


class _Examples(Examples):
    def __init__(self, healing: _Healing, role: str, indices: range) -> None:
        self._healing, self._role, self._indices = healing, role, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Example | Self:
        if isinstance(index, slice):
            return type(self)(self._healing, self._role, self._indices[index])
        return self._healing.read(lambda data: getattr(data, self._role)[self._indices[index]])


class _Places(Mapping[str, list[str]]):
    """Read on first use: they are as many as the rows that are cut, and a run never asks."""

    def __init__(self, read: Callable[[], dict[str, list[str]]]) -> None:
        self._read = read

    @cached_property
    def _places(self) -> dict[str, list[str]]:
        return self._read()

    def __getitem__(self, note: str) -> list[str]:
        return self._places[note]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
