"""Finding pieces in a store of the current version, whose manifest says which rank has which.

A file holds its pieces back to back, sorted by group and name. Their positions therefore follow
from the manifest, and a rank's index has only checksums.
"""

import base64
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from scale_bema.checkpoint.store.checksums import span_count
from scale_bema.checkpoint.store.layout import Layout, parse_spec
from scale_bema.checkpoint.store.rank_file import Place, RankFile, read_index, stem_of
from scale_bema.sharding.shard import Shape, Shard, TensorSpec

MANIFEST = "manifest.json"
VERSION = 2

_CHECKSUM = np.dtype("<u4")


def encode_checksums(checksums: Sequence[int]) -> str:
    return base64.b64encode(np.array(checksums, _CHECKSUM).tobytes()).decode()


class RankedLayout(Layout):
    """All the pieces of a tensor, in the order of the ranks that wrote them."""

    def __init__(self, spec: TensorSpec, pieces: array) -> None:
        """`pieces` has the rank, the offset and the size of one after the other."""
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
