"""Tokenised examples: their bytes, and an index that describes them without reading those."""

import hashlib
import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import numpy as np

from scale_bema.batches import Example

# Token ids, and a byte for each that is 1 where the loss falls on it.
Encoded = tuple[array, bytes]
Rows = Sequence[int] | np.ndarray

TOKEN_BYTES = 5
ENTRY = np.dtype([("number", "<i8"), ("length", "<i4"), ("loss_tokens", "<i4"), ("digest", "<u8")])
"""An example's number among all that its sources gave, and what `describe` says of it."""


def pack(example: Encoded) -> bytes:
    """The ids as little-endian int32, and then the loss mask."""
    ids, mask = example
    return np.asarray(ids, "<i4").tobytes() + mask


def unpack(packed: bytes) -> Example:
    length = len(packed) // TOKEN_BYTES
    tokens = np.frombuffer(packed, "<i4", length).astype(np.int64)
    mask = np.frombuffer(packed[-length:], np.uint8)
    prompt_len = int(mask.argmax())
    return Example(tokens, prompt_len, mask[prompt_len:].astype(np.float32))


def describe(packed: bytes) -> tuple[int, int, int]:
    """An example's tokens, those with a loss, and a hash that is the same on any machine."""
    length = len(packed) // TOKEN_BYTES
    return length, packed[-length:].count(1), as_number(hashlib.sha256(packed))


def answer_digests(packed: bytes) -> list[int]:
    """For each run of tokens with a loss, a hash of all tokens up to its end."""
    length = len(packed) // TOKEN_BYTES
    digests, tokens, start = [], hashlib.sha256(), 0
    for answer in re.finditer(b"\1+", packed[-length:]):
        tokens.update(packed[4 * start : 4 * answer.end()])
        digests.append(as_number(tokens))
        start = answer.end()
    return digests


def as_number(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:8], "little")


class Examples(Sequence[Example]):
    """A read-only sequence of examples."""

    def __init__(self, index: np.ndarray, read: Callable[[np.ndarray], list[bytes]]) -> None:
        """`read` gives the packed examples for some entries of `index`."""
        self._index, self._read = index, read

    def __len__(self) -> int:
        return len(self._index)

    @overload
    def __getitem__(self, row: int) -> Example: ...
    @overload
    def __getitem__(self, row: slice) -> Self: ...
    def __getitem__(self, row: Any) -> Example | Self:
        if isinstance(row, slice):
            return type(self)(self._index[row], self._read)
        return self.take([row])[0]

    def take(self, rows: Rows) -> list[Example]:
        """Several examples. From a disk, that is quicker than one at a time."""
        return [unpack(packed) for packed in self._read(self._entries(rows))]

    def lengths(self, rows: Rows) -> np.ndarray:
        return self._entries(rows)["length"].astype(np.int64)

    def loss_tokens(self, rows: Rows) -> np.ndarray:
        return self._entries(rows)["loss_tokens"].astype(np.int64)

    def _entries(self, rows: Rows) -> np.ndarray:
        return self._index.take(np.asarray(rows, np.int64))
