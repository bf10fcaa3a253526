"""Tokenised examples in flat arrays: 5 bytes a token, and no Python object for each row."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Self, overload

import numpy as np

from scale_bema.batches import Example

# Token ids, and a byte for each that is 1 where the loss falls on it.
Encoded = tuple[array, bytes]


class ExampleStore(Sequence[Example]):
    """A read-only sequence of examples. Selections share its arrays."""

    def __init__(self, tokens: np.ndarray, trained: np.ndarray, bounds: np.ndarray) -> None:
        self._tokens, self._trained = tokens, trained
        self._bounds = bounds  # [examples, 2]: where each starts and ends

    @classmethod
    def pack(cls, encoded: Iterable[Encoded]) -> Self:
        tokens, trained, ends = array("i"), bytearray(), array("q", [0])
        for ids, mask in encoded:
            tokens += ids
            trained += mask
            ends.append(len(tokens))
        return cls(
            np.asarray(tokens).astype("<i4", copy=False),
            np.frombuffer(trained, dtype=bool),
            np.column_stack([ends[:-1], ends[1:]]),
        )

    def __len__(self) -> int:
        return len(self._bounds)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> Self: ...
    def __getitem__(self, index: int | slice | np.ndarray) -> Example | Self:
        if isinstance(index, slice) or (isinstance(index, np.ndarray) and index.ndim):
            return type(self)(self._tokens, self._trained, self._bounds[index])
        start, end = self._bounds[index]
        trained = self._trained[start:end]
        prompt_len = int(trained.argmax())
        tokens = self._tokens[start:end].astype(np.int64)
        return Example(tokens, prompt_len, trained[prompt_len:].astype(np.float32))

    @property
    def token_count(self) -> int:
        return int(np.diff(self._bounds).sum())

    def digests(self) -> np.ndarray:
        """A 64-bit hash of each example's tokens and loss mask, the same on any machine."""
        digests = bytearray()
        for start, end in self._bounds:
            digest = hashlib.sha256(self._tokens[start:end].data)
            digest.update(self._trained[start:end].data)
            digests += digest.digest()[:8]
        return np.frombuffer(digests, dtype="<u8")
