"""Reading a store, in any layout of the ranks.

Each rank reads only the bytes of its own shards, and verifies their checksums. `PendingLoad` does
that for a whole load before it writes anything, so that a load that fails changes nothing.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from scale_bema.checkpoint import integrity, tensor_file
from scale_bema.checkpoint.store.index import MANIFEST, VERSION, Index, IndexV1
from scale_bema.checkpoint.store.rank_file import OpenFiles, Place
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import DirectRead, LazyShard, Region, Shape, Shard, TensorSpec

_SCRATCH_BYTES = 1 << 19
"""The rows that are read at once to take some columns from them. They stay in a core's cache."""


_INDEXES: dict[int, type[Index | IndexV1]] = {1: IndexV1, 2: Index}


class Store:
    """A written store, opened by one rank. No method makes a collective call.

    Its files stay open for as long as something from `pieces` or `whole` is referred to.
    """

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self._alone = ranks.world_size() == 1
        manifest, _ = integrity.read_json(folder / MANIFEST)
        with integrity.parsing(folder):
            if manifest["format"] != kind:
                raise CheckpointError(f"{folder} holds a {manifest['format']}, not a {kind}.")
            if (version := manifest["version"]) > VERSION:
                raise CheckpointError(
                    f"{folder} has format version {version}, and this release reads up to "
                    f"version {VERSION}. Upgrade scale_bema."
                )
            self._index = _INDEXES[version](folder, manifest)
            self.meta = manifest["meta"]
        self.tensors = self._index.tensors
        self._files = weakref.ref(OpenFiles())  # weak, so that a Store alone holds no file open

    def pieces(self, group: str, shard: Shard) -> list[LazyShard]:
        """The stored elements of `shard`, after checking their checksums."""
        spec = self.tensors[group].get(shard.key)
        if spec is None:
            raise CheckpointError(f"{self.folder} is from another model: it has no {shard.key}.")
        first_dim = 1 if shard.padded else 0  # the number of padding rows depends on the layout
        if spec.shape[first_dim:] != shard.shape[first_dim:] or len(spec.shape) < first_dim:
            raise CheckpointError(
                f"{self.folder} is from another model: {shard.key} has shape {spec.shape} there "
                f"and {shard.shape} here."
            )
        whole = Shard.whole(shard.key, spec.shape)
        common = whole.overlap(shard)
        return [self._lazy(group, whole.part(common[0]), verify=True)] if common else []

    def whole(self, group: str, key: str, *, verify_now: bool = True) -> LazyShard:
        """A whole tensor, of which only the parts asked for are ever in memory.

        Without `verify_now`, only its files' sizes are checked now, and each part's values when
        they are read. That saves a pass over the disk.
        """
        return self._lazy(group, Shard.whole(key, self.tensors[group][key].shape), verify_now)

    def _lazy(self, group: str, box: Shard, verify: bool) -> LazyShard:
        files = self._files() or OpenFiles()
        self._files = weakref.ref(files)
        dtype, locate = self.tensors[group][box.key].dtype, partial(self._index.locate, group)
        stored = StoredBox(self.folder, box, dtype, locate, files, self._alone)
        stored.check(values=verify)
        return LazyShard(box, dtype, stored)


@dataclass(frozen=True, eq=False)
class StoredBox(DirectRead):
    """The values of a box of a stored tensor, put together from the files that hold its parts."""

    folder: Path
    box: Shard
    dtype: torch.dtype
    locate: Callable[[Shard], Iterable[Place]]
    files: OpenFiles
    every_header: bool
    """If False, a file's header is verified only by the rank that reads the file's first piece."""

    def __call__(self, region: Region) -> torch.Tensor:
        box = self.box.part(region)
        values = torch.empty(box.size, dtype=self.dtype, device="cpu")
        self._fill(box, values)
        return values

    def into(self, region: Region, out: torch.Tensor) -> None:
        box = self.box.part(region)
        if out.is_cpu and out.dtype == self.dtype and out.is_contiguous():
            self._fill(box, out)
            return
        for block in tensor_file.blocks(box, self.dtype):
            in_out, in_box = box.overlap(block), self.box.overlap(block)
            assert in_out and in_box
            out[in_out[0]] = self(in_box[0])

    def check(self, *, values: bool) -> None:
        """Raise unless the box's files are there at their full size, and if asked, its values."""
        places = self._places(self.box)
        with integrity.reading(self.folder):
            for place in places if values else ():
                self._verify(place)

    def _places(self, box: Shard) -> list[Place]:
        with integrity.parsing(self.folder):
            return list(self.locate(box))

    def _verify(self, place: Place) -> None:
        if self.every_header or place.position == place.file.header_bytes:
            place.file.verify_header(self.files)
        place.file.verify(self.files, place, self.box.key)

    def _fill(self, box: Shard, out: torch.Tensor) -> None:
        if not box.numel:
            return
        # numpy lacks bf16 and fp8, so the values are moved as unsigned integers of their width.
        words: Any = np.frombuffer(tensor_file.as_bytes(out), f"u{self.dtype.itemsize}")
        words = words.reshape(box.size)
        with integrity.reading(self.folder):
            for place in self._places(box):
                self._verify(place)
                file, part, position, _ = place
                read, target = partial(self.files.read, file.path), words[*part.in_box, ...]
                contiguous_in_file = part.end - part.begin == part.nbytes
                if contiguous_in_file and target.flags.c_contiguous:
                    read(position + part.begin, target.data.cast("B"))
                else:
                    _copy_rows(read, position, part.piece_size, part.in_piece, target)


def _copy_rows(
    read: Callable[[int, memoryview], None],
    position: int,
    size: Shape,
    region: Region,
    out: np.ndarray,
) -> None:
    """Copy a region of the piece at `position`, of which whole rows are read, a few at a time."""
    row_bytes = math.prod(size[1:]) * out.itemsize
    stride = max(1, _SCRATCH_BYTES // row_bytes)
    for row in range(0, len(out), stride):
        at = position + (region[0].start + row) * row_bytes
        if row_bytes > _SCRATCH_BYTES:
            _copy_rows(read, at, size[1:], region[1:], out[row])
        else:
            rows = np.empty((min(stride, len(out) - row), *size[1:]), out.dtype)
            read(at, rows.data.cast("B"))
            out[row : row + stride] = rows[:, *region[1:]]


class SavedTensors(Protocol):
    """A `Store`, or a state dict that is read like one."""

    meta: Any
    tensors: dict[str, dict[str, TensorSpec]]
    """The whole tensors by group and name, the same on every rank."""

    @property
    def folder(self) -> object:
        """What messages call it."""

    def pieces(self, group: str, shard: Shard) -> list[LazyShard]:
        """The pieces that hold the elements of `shard`. Raises if some are missing."""


def describe_extra_tensor(source: object, key: str) -> str:
    return f"{source} is from another model: it has {key}, which this one lacks or cannot train."


class PendingLoad:
    """Copies that have been checked and not yet made. Every rank calls every method."""

    def __init__(self, store: SavedTensors) -> None:
        self._store = store
        self._action = f"Reading {store.folder}"
        self._copies: list[tuple[Shard, torch.Tensor, list[LazyShard]]] = []

    def check(self, group: str, targets: Iterable[tuple[Shard, torch.Tensor]]) -> None:
        """Verify that `group` has exactly the ranks' tensors, undamaged, and note the copies."""
        keys = set()
        with ranks.raise_on_all_ranks(CheckpointError, self._action):
            for shard, local in targets:
                self._copies.append((shard, local, self._store.pieces(group, shard)))
                keys.add(shard.key)
        # A stored tensor may belong to another pipeline stage, but some rank must have it.
        stored = list(self._store.tensors[group])
        holders = ranks.all_reduce_sum([key in keys for key in stored])
        if extra := [key for key, count in zip(stored, holders, strict=True) if not count]:
            raise CheckpointError(describe_extra_tensor(self._store.folder, extra[0]))

    def apply(self) -> None:
        with ranks.raise_on_all_ranks(CheckpointError, self._action):
            for shard, local, pieces in self._copies:
                assembly.fill(shard, shard.view(local.data), pieces)
        self._copies.clear()  # closes the files: NFS cannot delete a folder while they are open
