"""Finding pieces in a store of version 1, where only each rank's index says what it has."""

import math
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from scale_bema.checkpoint.store.checksums import span_count
from scale_bema.checkpoint.store.layout import Layout, parse_spec
from scale_bema.checkpoint.store.rank_file import Place, RankFile, read_index
from scale_bema.errors import DamagedCheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard


class IndexV1:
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
