"""How tokenised examples are stored: their bytes end to end, and an index into those bytes.

An example's bytes are its token ids as little-endian int32, followed by its loss mask with one byte
a token. Checkpoints record hashes of these bytes, so the format cannot change.
"""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import numpy as np

from scale_bema.batches import Example

Encoded = tuple[array, bytes]
"""An example's token ids, and a mask that is 1 where the loss falls."""
Rows = Sequence[int] | np.ndarray

BYTES_PER_TOKEN = 5
INDEX_ENTRY = np.dtype(
    [
        ("offset", "<i8"),  # Where the example's bytes start.
        ("length", "<i4"),
        ("loss_tokens", "<i4"),
        ("digest", "<u8"),
        # One row of the data may give several examples, which are held out together.
        ("row_start", "<i8"),  # The position of the row's first example in the unsplit index.
        ("row_digest", "<u8"),  # A hash of the row's text, which `max_length` does not change.
    ]
)


class Examples(Sequence[Example]):
    """A read-only sequence of examples. Only `take` and indexing read their tokens."""

    def __init__(self, index: np.ndarray, read: Callable[[np.ndarray], list[bytes]]) -> None:
        """`read` gives the bytes of some entries of `index`, from memory or from the cache."""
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
        return [_deserialize(stored) for stored in self._read(self._entries(rows))]

    def lengths(self, rows: Rows) -> np.ndarray:
        return self._entries(rows)["length"].astype(np.int64)

    def loss_tokens(self, rows: Rows) -> np.ndarray:
        return self._entries(rows)["loss_tokens"].astype(np.int64)

    def _entries(self, rows: Rows) -> np.ndarray:
        return self._index.take(np.asarray(rows, np.int64))


def serialize(example: Encoded) -> bytes:
    ids, mask = example
    return np.asarray(ids, "<i4").tobytes() + mask


def _deserialize(stored: bytes) -> Example:
    length = len(stored) // BYTES_PER_TOKEN
    tokens = np.frombuffer(stored, "<i4", length).astype(np.int64)
    mask = np.frombuffer(stored[-length:], np.uint8)
    prompt_len = int(mask.argmax())
    return Example(tokens, prompt_len, mask[prompt_len:].astype(np.float32))


def byte_ranges(entries: np.ndarray) -> list[tuple[int, int]]:
    """The offset and the size of each entry's bytes."""
    return [(offset, BYTES_PER_TOKEN * n) for offset, n in entries[["offset", "length"]].tolist()]


def describe(stored: bytes) -> tuple[int, int, int]:
    """An example's `length`, `loss_tokens` and `digest`, as the index has them."""
    length = len(stored) // BYTES_PER_TOKEN
    return length, stored[-length:].count(1), as_uint64(hashlib.sha256(stored))


def as_uint64(hasher: Any) -> int:
    return int.from_bytes(hasher.digest()[:8], "little")
