"""The shard: where some of this rank's elements lie in a whole parameter.

Engines split parameters in many ways: by rows, by columns, or as ranges of a flat buffer. Each of
those is a list of boxes, so averaging, checkpoints and export are written once, over shards.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

Shape = tuple[int, ...]
Region = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class Shard:
    """A box of one parameter, which lies in row-major order in one of this rank's tensors.

    A shard holds no tensor. The same shard finds its box in the master weights, in the average
    and in the optimizer's moments, because all of them are laid out alike.
    """

    key: str
    """The parameter's name, the same on every rank and in every layout."""
    shape: Shape
    """Shape of the whole parameter."""
    offset: Shape
    """The box's first corner in the whole parameter."""
    size: Shape
    """Shape of the box."""
    start: int = 0
    """Index of the box's first element in the flattened local tensor."""
    owned: bool = True
    """True on exactly one of the ranks that hold these elements: the one that stores them."""
    padded: bool = False
    """The parameter ends in padding rows, whose number depends on the layout."""

    @classmethod
    def whole(cls, key: str, shape: Sequence[int], *, owned: bool = True) -> "Shard":
        return cls(key, tuple(shape), (0,) * len(shape), tuple(shape), owned=owned)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def region(self) -> Region:
        """The box as an index into the whole parameter."""
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.size, strict=True))

    def view(self, local: torch.Tensor) -> torch.Tensor:
        """This shard's box, as a view of the local tensor or of one laid out like it."""
        if local.shape == self.size:  # also serves tensors that cannot be flattened in place
            return local
        return local.view(-1)[self.start : self.start + self.numel].view(self.size)

    def part(self, region: Region) -> "Shard":
        """The box that `region` picks from this one."""
        offset, size = list(self.offset), list(self.size)
        for dim, run in enumerate(region):
            first, end, _ = run.indices(size[dim])
            offset[dim], size[dim] = offset[dim] + first, max(0, end - first)
        return Shard(self.key, self.shape, tuple(offset), tuple(size))

    def overlap(self, other: "Shard") -> tuple[Region, Region] | None:
        """The elements that both boxes hold, as an index into each, or None if there are none."""
        mine, theirs = [], []
        for a, m, b, n in zip(self.offset, self.size, other.offset, other.size, strict=True):
            low, high = max(a, b), min(a + m, b + n)
            if low >= high:
                return None
            mine.append(slice(low - a, high - a))
            theirs.append(slice(low - b, high - b))
        return tuple(mine), tuple(theirs)

    def overlap_numel(self, other: "Shard") -> int:
        common = self.overlap(other)
        return math.prod(part.stop - part.start for part in common[0]) if common else 0


def with_tensors(
    shards: Iterable[Iterable[Shard]], tensors: Iterable[torch.Tensor]
) -> list[tuple[Shard, torch.Tensor]]:
    """Each of an adapter's shards, with the one of `tensors` that it lies in."""
    return [(s, tensor) for some, tensor in zip(shards, tensors, strict=True) for s in some]


def slice_shards(shards: Iterable[Shard], begin: int, end: int, *, at: int = 0) -> list[Shard]:
    """What is left of `shards` when only elements `begin:end` of their tensor are kept.

    The kept elements move to index `at`. This is what every sharded optimizer does to a parameter.
    """
    kept = []
    for shard in shards:
        low, high = max(begin, shard.start), min(end, shard.start + shard.numel)
        start = at + low - begin
        for corner, size in _boxes(shard.size, low - shard.start, high - shard.start):
            offset = tuple(a + b for a, b in zip(shard.offset, corner, strict=True))
            kept.append(replace(shard, offset=offset, size=size, start=start))
            start += math.prod(size)
    return kept


def _boxes(shape: Shape, begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Corner and size of the boxes, at most 2·ndim − 1, that make up a row-major range."""
    if begin >= end:
        return
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    width = math.prod(inner)
    while begin < end:
        row, column = divmod(begin, width)
        rows = 0 if column else (end - begin) // width
        if rows:  # whole rows make one box
            yield (row, *(0 for _ in inner)), (rows, *inner)
            begin += rows * width
        else:  # part of one row, which is a range of a tensor with one dimension less
            stop = min(end, (row + 1) * width)
            for corner, size in _boxes(inner, column, column + stop - begin):
                yield (row, *corner), (1, *size)
            begin = stop


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class DirectRead(ABC):
    """A `read` of a `LazyShard` that can also write its values in place, which saves a copy."""

    @abstractmethod
    def __call__(self, region: Region) -> torch.Tensor: ...

    @abstractmethod
    def into(self, region: Region, out: torch.Tensor) -> None: ...


class LazyShard(NamedTuple):
    """A shard with its values, which are produced only when asked for."""

    shard: Shard
    dtype: torch.dtype
    """The dtype in which the values are to be written."""
    read: Callable[[Region], torch.Tensor]
    """The values of a part of the box."""

    @classmethod
    def of(cls, shard: Shard, local: torch.Tensor, dtype: torch.dtype | None = None) -> "LazyShard":
        """The values that `shard` has in the tensor `local`."""
        return cls(shard, dtype or local.dtype, shard.view(local.detach()).__getitem__)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    # `to_local` goes through autograd, which is too slow for every update.
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
