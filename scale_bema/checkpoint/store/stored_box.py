"""The values of a box of a stored tensor, put together from the files that hold its parts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scale_bema.checkpoint import damage, tensor_file
from scale_bema.checkpoint.store.open_files import OpenFiles
from scale_bema.checkpoint.store.rank_file import Place
from scale_bema.sharding.shard import DirectRead, Region, Shape, Shard

_SCRATCH_BYTES = 1 << 19
"""The rows that are read at once to take some columns from them. They stay in a core's cache."""


@dataclass(frozen=True, eq=False)
class StoredBox(DirectRead):
    """A read checks those of its spans that have not been checked yet."""

    folder: Path
    box: Shard
    dtype: torch.dtype
    locate: Callable[[Shard], Iterable[Place]]
    files: OpenFiles
    every_header: bool
    """Else a file's header, which only other programs use, is left to who reads its first piece."""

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
        with damage.reading(self.folder):
            for place in places if values else ():
                self._verify(place)

    def _places(self, box: Shard) -> list[Place]:
        with damage.parsing(self.folder):
            return list(self.locate(box))

    def _verify(self, place: Place) -> None:
        if self.every_header or place.position == place.file.header_bytes:
            place.file.verify_header(self.files)
        place.file.verify(self.files, place, self.box.key)

    def _fill(self, box: Shard, out: torch.Tensor) -> None:
        if not box.numel:
            return
        words: Any = np.frombuffer(tensor_file.raw(out), f"u{self.dtype.itemsize}").reshape(
            box.size
        )
        with damage.reading(self.folder):
            for place in self._places(box):
                self._verify(place)
                file, part, position, _ = place
                read, target = partial(self.files.read, file.path), words[*part.in_box, ...]
                if part.end - part.begin == part.nbytes and target.flags.c_contiguous:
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
