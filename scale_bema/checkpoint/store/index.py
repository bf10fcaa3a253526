"""Finding the stored pieces that make up a box of a tensor, in either version of the store.

The manifest says which rank wrote which pieces. A file holds its pieces back to back, sorted by
group and name, so their positions follow from the manifest and a rank's index has only checksums.
"""

import base64
import math
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from scale_bema.checkpoint.store.rank_file import (
    Part,
    Place,
    RankFile,
    read_index,
    span_count,
    stem_of,
)
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import DamagedCheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shape, Shard, TensorSpec

MANIFEST = "manifest.json"
VERSION = 2

_CHECKSUM = np.dtype("<u4")


def encode_checksums(checksums: Sequence[int]) -> str:
    return base64.b64encode(np.array(checksums, _CHECKSUM).tobytes()).decode()


def parse_spec(entry: dict[str, Any]) -> TensorSpec:
    """A manifest's entry as a spec. Its checksum shows that it is intact, not that it is sane."""
    shape = entry["shape"]
    whole = len(shape) <= 64 and all(type(n) is int and n >= 0 for n in shape)
    if not whole or math.prod(n or 1 for n in shape) >= 2**48:
        raise ValueError(f"a tensor has the impossible shape {shape!r:.80}")
    return TensorSpec(tuple(shape), DTYPES[entry["dtype"]])


class Layout:
    """How one tensor is cut into stored pieces."""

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
        box, width = Shard("", self.spec.shape, offset, size), self.spec.dtype.itemsize
        parts = []
        for piece, corner, lengths in zip(pieces.tolist(), corners, sizes, strict=True):
            stored = Shard("", self.spec.shape, corner, tuple(lengths))
            common = stored.overlap(box)
            assert common is not None
            # The row-major indices, within the piece, of the first and last common element.
            first, last, nbytes = 0, 0, width
            for run, length in zip(common[0], lengths, strict=True):
                first, last = first * length + run.start, last * length + run.stop - 1
                nbytes *= run.stop - run.start
            extent = nbytes, first * width, (last + 1) * width
            parts.append(Part(piece, stored.size, stored.numel * width, *common, *extent))
        return parts


def _column(numbers: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.int64)[:, None]


class RankedLayout(Layout):
    """All the pieces of a tensor, in the order of the ranks that wrote them."""

    def __init__(self, spec: TensorSpec, pieces: array) -> None:
        """`pieces` is flat: for each piece its rank, then its offset, then its size."""
        table = np.array(pieces, np.int64).reshape(-1, 1 + 2 * len(spec.shape))
        super().__init__(spec, table[:, 1:])
        self.ranks = table[:, 0].copy()
        if (np.diff(self.ranks, prepend=0) < 0).any():
            raise ValueError("a tensor's pieces are not in the order of their ranks")
        self.amounts = np.stack([self.piece_bytes, span_count(self.piece_bytes)])
        """The bytes and the spans of each piece."""
        earlier = self.amounts.cumsum(axis=1) - self.amounts
        self.before = earlier - earlier[:, self.ranks.searchsorted(self.ranks)]
        """The bytes and the spans of the same rank's earlier pieces."""


class Index:
    """A store of the current version. A rank's index is read when its file is first needed."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder, self._index_checksums = folder, manifest["files"]
        layouts = [
            RankedLayout(parse_spec(entry), array("q", entry["pieces"]))
            for entry in manifest["layouts"]
        ]
        if any(each.piece_bytes.sum(dtype=float) != each.spec.nbytes for each in layouts):
            raise ValueError("a tensor's pieces do not add up to its shape")
        by_number = dict(enumerate(layouts))  # unlike the list, it has no entry at -1
        self.tensors = {
            group: {key: by_number[number].spec for key, number in tensors.items()}
            for group, tensors in manifest["tensors"].items()
        }
        names = sorted((group, key) for group in self.tensors for key in self.tensors[group])
        numbers = [manifest["tensors"][group][key] for group, key in names]
        self._by_name = {name: (n, by_number[numbers[n]]) for n, name in enumerate(names)}
        self._layout_numbers = np.array(numbers, np.int64)
        self._by_rank = _ByRank(layouts)
        self._files: dict[int, tuple[RankFile, memoryview, memoryview]] = {}
        # Layers and groups repeat the same few layouts, and are asked for the same boxes.
        self._parts = lru_cache(maxsize=256)(_ranked_parts)

    def locate(self, group: str, box: Shard) -> Iterator[Place]:
        """The places of all elements of `box`."""
        tensor, layout = self._by_name[group, box.key]
        for part, rank, bytes_before, spans_before in self._parts(layout, box.offset, box.size):
            file, positions, spans = self._files.get(rank) or self._read_index(rank)
            yield Place(file, part, positions[tensor] + bytes_before, spans[tensor] + spans_before)

    def _read_index(self, rank: int) -> tuple[RankFile, memoryview, memoryview]:
        """A rank's file, and the position and the first span of each tensor in it."""
        stem = stem_of(rank)
        path, index = read_index(self._folder, stem, self._index_checksums[stem])
        checksums = np.frombuffer(base64.b64decode(index["checksums"]), _CHECKSUM)
        file = RankFile(path, index, checksums.astype(np.uint32, copy=False).data)
        nbytes, spans = (each[self._layout_numbers] for each in self._by_rank.amounts(rank))
        if (nbytes.sum(), spans.sum()) != (file.size - file.header_bytes, len(checksums)):
            raise ValueError(f"the pieces of {stem} do not fit its file")
        positions = (file.header_bytes + nbytes.cumsum() - nbytes).astype(np.int64)
        self._files[rank] = file, positions.data, (spans.cumsum() - spans).astype(np.int32).data
        return self._files[rank]


def _ranked_parts(layout: RankedLayout, offset: Shape, size: Shape) -> list[tuple[Any, ...]]:
    """Each part of a box, with its piece's rank and what `before` has for the piece."""
    parts = layout.parts(offset, size)
    if sum(part.nbytes for part in parts) != TensorSpec(size, layout.spec.dtype).nbytes:
        raise ValueError("a tensor's pieces overlap")
    pieces = [part.piece for part in parts]
    columns = layout.ranks[pieces].tolist(), *layout.before[:, pieces].tolist()
    return list(zip(parts, *columns, strict=True))


class _ByRank:
    """The pieces of all layouts, sorted by rank."""

    def __init__(self, layouts: Sequence[RankedLayout]) -> None:
        self._layout_count = len(layouts)
        tables = (
            np.vstack([layout.ranks, np.full_like(layout.ranks, number), layout.amounts])
            for number, layout in enumerate(layouts)
        )
        table = np.hstack([np.empty((4, 0), np.int64), *tables])
        self._table = table.take(table[0].argsort(), axis=1)

    def amounts(self, rank: int) -> list[np.ndarray]:
        """The bytes and the spans that `rank` has of each layout, as floats, which cannot wrap."""
        first, end = self._table[0].searchsorted([rank, rank + 1])
        _, numbers, *amounts = self._table[:, first:end]
        return [np.bincount(numbers, each, self._layout_count) for each in amounts]


class IndexV1:
    """A store of version 1, where only each rank's own index says which pieces it has."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder = folder
        self.tensors = {
            group: {key: parse_spec(entry) for key, entry in tensors.items()}
            for group, tensors in manifest["tensors"].items()
        }
        self._rows = {
            (group, key): (array("q"), len(spec.shape), spec.dtype.itemsize)
            for group, specs in self.tensors.items()
            for key, spec in specs.items()
        }
        """For each piece found so far: its file's number, position, first span, offset and size."""
        self._files: list[RankFile] = []
        # Indexes are read only until the wanted elements are found: first this rank's own, then
        # the first, which has what all ranks replicate, then the nearest.
        files = list(manifest["files"].items())
        own = ranks.rank() * len(files) // ranks.world_size()
        order = sorted(range(len(files)), key=lambda n: (n != own, n != 0, abs(n - own)))
        self._indexes = [files[number] for number in order]

    def locate(self, group: str, box: Shard) -> Iterator[Place]:
        """The places of all elements of `box`."""
        rows, ndim, width = self._rows[group, box.key]
        missing, seen = box.numel * width, 0
        while missing > 0:
            if seen == len(rows):
                self._read_index(wanted=box.key)
                continue
            table, seen = np.array(rows[seen:]).reshape(-1, 3 + 2 * ndim), len(rows)
            layout = Layout(self.tensors[group][box.key], table[:, 3:])
            for part in layout.parts(box.offset, box.size):
                number, position, first_span = table[part.piece, :3].tolist()
                yield Place(self._files[number], part, position, first_span)
                missing -= part.nbytes

    def _read_index(self, wanted: str) -> None:
        number = len(self._files)
        if number == len(self._indexes):
            raise DamagedCheckpointError(
                f"{self._folder} is incomplete: no file has all of {wanted}."
            )
        path, index = read_index(self._folder, *self._indexes[number])
        checksums = array("I", [crc for piece in index["pieces"] for crc in piece[-1]])
        file, first_span = RankFile(path, index, checksums), 0
        self._files.append(file)
        for group, key, offset, size, position, spans in index["pieces"]:
            rows, ndim, width = self._rows[group, key]
            if not len(offset) == len(size) == ndim:
                raise ValueError(f"a piece of {key} lies outside its tensor")
            rows.fromlist([number, position, first_span, *offset, *size])
            nbytes = math.prod(size) * width
            if not 0 <= position <= file.size - nbytes or len(spans) != span_count(nbytes):
                raise ValueError(f"a piece of {key} does not fit its file")
            first_span += len(spans)
