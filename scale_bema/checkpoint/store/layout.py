"""How one tensor is cut into stored pieces, and which parts of them make up a box."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.sharding.shard import Region, Shape, Shard, TensorSpec


class Part(NamedTuple):
    """The elements that a stored piece and a wanted box have in common."""

    piece: int
    """The piece's number in its layout."""
    piece_size: Shape
    piece_bytes: int
    in_piece: Region
    in_box: Region
    nbytes: int
    begin: int
    end: int
    """The bytes of the piece from the part's first element to its last."""


def parse_spec(entry: dict[str, Any]) -> TensorSpec:
    """A checksum shows that a shape is as written, not that it is possible."""
    shape = entry["shape"]
    whole = len(shape) <= 64 and all(type(n) is int and n >= 0 for n in shape)
    if not whole or math.prod(n or 1 for n in shape) >= 2**48:
        raise ValueError(f"a tensor has the impossible shape {shape!r:.80}")
    return TensorSpec(tuple(shape), DTYPES[entry["dtype"]])


class Layout:
    def __init__(self, spec: TensorSpec, boxes: np.ndarray) -> None:
        """`boxes` has a row for each piece: its offset and then its size."""
        self.spec = spec
        # A row for each dimension, since numpy is slow along a short last axis.
        self._offsets, self._sizes = np.split(boxes.T.copy(), 2)
        if (boxes < 0).any() or (self._sizes > _column(spec.shape) - self._offsets).any():
            raise ValueError("a piece lies outside its tensor")
        self.piece_bytes = self._sizes.prod(axis=0) * spec.dtype.itemsize

    def parts(self, offset: Shape, size: Shape) -> list[Part]:
        """What the pieces hold of the box at `offset`."""
        low = np.maximum(self._offsets, _column(offset))
        high = np.minimum(self._offsets + self._sizes, _column(offset) + _column(size))
        (pieces,) = (low < high).all(axis=0).nonzero()
        corners, sizes = (each[:, pieces].T.tolist() for each in (self._offsets, self._sizes))
        box, width, parts = Shard("", self.spec.shape, offset, size), self.spec.dtype.itemsize, []
        for piece, corner, lengths in zip(pieces.tolist(), corners, sizes, strict=True):
            stored = Shard("", self.spec.shape, corner, tuple(lengths))
            common = stored.overlap(box)
            assert common is not None
            first, last, nbytes = 0, 0, width
            for run, length in zip(common[0], lengths, strict=True):
                first, last = first * length + run.start, last * length + run.stop - 1
                nbytes *= run.stop - run.start
            extent = nbytes, first * width, (last + 1) * width
            parts.append(Part(piece, stored.size, stored.numel * width, *common, *extent))
        return parts


def _column(numbers: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.int64)[:, None]
