"""Tokenised examples in flat arrays: 5 bytes a token, and no Python object for each row."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self, overload

import numpy as np

from scale_bema.batches import Example

# Token ids, and a byte for each that is 1 where the loss falls on it.
Encoded = tuple[array, bytes]

TOKEN_BYTES = 5
ENTRY = np.dtype([("start", "<i8"), ("end", "<i8"), ("digest", "<u8"), ("first_digest", "<u8")])
"""Where an example's bytes are, and its hashes."""


class Array(Protocol):
    """A NumPy array, or one that is read from a file a slice at a time."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...


class Examples(Sequence[Example]):
    def take(self, rows: Iterable[int]) -> list[Example]:
        return [self[int(row)] for row in rows]

    def lengths(self, rows: Iterable[int]) -> np.ndarray:
        return np.array([len(example.tokens) for example in self.take(rows)], np.int64)

    def loss_tokens(self, rows: Iterable[int]) -> np.ndarray:
        masks = (np.asarray(example.loss_mask) for example in self.take(rows))
        return np.array([np.count_nonzero(mask) for mask in masks], np.int64)


class ExampleStore(Examples):
    """A read-only sequence of examples. Selections share its bytes."""

    def __init__(self, packed: Array, entries: Array) -> None:
        """`packed` has each example's ids as little-endian int32, and then its loss mask."""
        self.packed, self.entries = packed, entries

    @classmethod
    def pack(cls, examples: Iterable[tuple[Encoded, Encoded]]) -> Self:
        """From each example as it is now, and as it was when the run began."""
        packed, entries = bytearray(), []
        for now, first in examples:
            data = _as_bytes(now)
            digest = _digest(data)
            first_digest = digest if first is now else _digest(_as_bytes(first))
            entries.append((len(packed), len(packed) + len(data), digest, first_digest))
            packed += data
        return cls(np.frombuffer(packed, np.uint8), np.array(entries, ENTRY))

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Self: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Example | Self:
        if isinstance(index, slice) or (isinstance(index, np.ndarray) and index.ndim):
            return type(self)(self.packed, self.entries[:][index])
        entry = self.entries[index]
        data = self.packed[entry["start"] : entry["end"]]
        length = len(data) // TOKEN_BYTES
        tokens, trained = data[:-length].view("<i4").astype(np.int64), data[-length:]
        prompt_len = int(trained.argmax())
        return Example(tokens, prompt_len, trained[prompt_len:].astype(np.float32))

    @property
    def token_count(self) -> int:
        entries = self.entries[:]
        return int((entries["end"] - entries["start"]).sum()) // TOKEN_BYTES

    @property
    def longest(self) -> int:
        """The tokens of the longest example."""
        entries = self.entries[:]
        return int((entries["end"] - entries["start"]).max(initial=0)) // TOKEN_BYTES

    def digests(self) -> np.ndarray:
        """A 64-bit hash of each example's tokens and loss mask, the same on any machine."""
        return self.entries[:]["digest"]

    def first_digests(self) -> np.ndarray:
        """The same under the encoding with which the run began."""
        return self.entries[:]["first_digest"]


def join(stores: Iterable[ExampleStore], write: Callable[[memoryview], object]) -> np.ndarray:
    """Hand the stores' bytes to `write`, one store at a time. Returns the entries of the whole."""
    joined, offset = [], 0
    for store in stores:
        entries = store.entries[:].copy()
        entries["start"] += offset
        entries["end"] += offset
        joined.append(entries)
        write(store.packed[:].data)
        offset += len(store.packed)
    return np.concatenate(joined)


def _as_bytes(example: Encoded) -> bytes:
    ids, mask = example
    return np.asarray(ids, "<i4").tobytes() + mask


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")
