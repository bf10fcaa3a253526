"""A run's data, memory-mapped from the cache."""

import json
import mmap
import os
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from scale_bema.data.cache import entries
from scale_bema.data.cache.build import PLACES, TOKENS, build
from scale_bema.data.cache.child import Say, in_a_child
from scale_bema.data.cache.order import StoredOrder
from scale_bema.data.examples import Data
from scale_bema.data.loader import Loader, Pulse
from scale_bema.data.store import ENTRY, Examples, describe
from scale_bema.data.summary import Places
from scale_bema.errors import InputError, ScaleBemaError


class CacheUnusable(ScaleBemaError):
    """The data can still be read without the cache."""


def load_cached(loader: Loader, pulse: Pulse = lambda: None, say: Say = lambda text: None) -> Data:
    """What `loader.load_in_memory` gives. The cache is filled first, if need be."""
    built = in_a_child(partial(_build_or_fail, loader), pulse, say)
    if isinstance(built, Exception):
        raise built
    try:
        return _open(built.pop("split"), built)
    except OSError as error:
        raise _unusable(error) from error


def _build_or_fail(loader: Loader, say: Say) -> dict[str, Path] | Exception:
    try:
        return build(loader, say)
    except InputError as error:
        return error
    except Exception as error:  # If it is not the cache's doing, it will come up again.
        return _unusable(error)


def _unusable(cause: Exception) -> CacheUnusable:
    return CacheUnusable(
        f"The token cache (data.cache_dir) is not used, so each rank tokenises all data: {cause}"
    )


def _open(split: Path, tokens: dict[str, Path]) -> Data:
    if (facts := entries.read(split)) is None:
        raise OSError(f"{split} was deleted")
    files = {role: TokenFile(entry, split) for role, entry in tokens.items()}
    train, held_out = (
        Examples(entries.mapped(split / role, ENTRY), files.get(role, files["train"]).read)
        for role in ("train", "eval")
    )
    order = partial(StoredOrder, root=split.parent)
    return Data(
        train, held_out, places=partial(_places, tokens.values()), make_order=order, **facts
    )


def _places(tokens: Iterable[Path]) -> Places:
    stored = (json.loads((entry / PLACES).read_text()) for entry in tokens)
    return {note: rows for places in stored for note, rows in places.items()}


class TokenFile:
    """The Arrow file of one role's examples. Each is checked against the index when it is read."""

    def __init__(self, entry: Path, split: Path) -> None:
        import pyarrow.ipc  # `datasets` would add 60 MB to every rank.

        self._entries = entry, split
        self._descriptor = os.open(entry / TOKENS, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._buffer = pyarrow.py_buffer(self._map)
        try:
            self._column = pyarrow.ipc.open_stream(self._buffer).read_all()["packed"]
        except (pyarrow.ArrowException, OSError, KeyError):
            raise self._damaged() from None

    def read(self, index: np.ndarray) -> list[bytes]:
        spans = [self._span(number) for number in index["number"].tolist()]
        for start, end in spans:  # The kernel then fetches all at once.
            page = start - start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_WILLNEED, page, end - page)
        # Read through the map, each example could add 2 MB of its neighbours to this process.
        examples = [os.pread(self._descriptor, end - start, start) for start, end in spans]
        if list(map(describe, examples)) != index[["length", "loss_tokens", "digest"]].tolist():
            raise self._damaged()
        return examples

    def _span(self, number: int) -> tuple[int, int]:
        """Where in the file an example starts and ends."""
        if 0 <= number < len(self._column):
            cell = self._column.slice(number, 1).chunk(0)
            _, offsets, values = cell.buffers()
            start, end = np.frombuffer(offsets, np.int64, 2, 8 * cell.offset).tolist()
            if 0 <= start < end <= values.size:
                position = values.address - self._buffer.address
                return position + start, position + end
        raise self._damaged()

    def _damaged(self) -> InputError:
        for entry in self._entries:
            entries.discard(entry)
        return InputError(
            f"The token cache's {self._entries[0]} is damaged. The next launch makes it again."
        )
