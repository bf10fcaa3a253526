"""One rank's data file, with the checksums that its index has for it."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scale_bema.checkpoint import checksummed_json, damage
from scale_bema.checkpoint.store.checksums import SPAN_BYTES, of_spans, span_count
from scale_bema.checkpoint.store.layout import Part
from scale_bema.checkpoint.store.open_files import OpenFiles
from scale_bema.errors import DamagedCheckpointError

_SPANS_AT_ONCE = 16
"""Enough to make the calls cheap, and few enough to stay in a cache."""


def stem_of(rank: int) -> str:
    return f"rank-{rank:05d}"


def read_index(folder: Path, stem: str, checksum: int) -> tuple[Path, dict[str, Any]]:
    """The path of a data file, and its index, which must have the manifest's `checksum`."""
    path = folder / f"{Path(stem).name}.json"
    index, found = checksummed_json.read(path)
    if found != checksum:
        raise DamagedCheckpointError(f"{path} belongs to another checkpoint.")
    return path.with_suffix(".safetensors"), index


class RankFile:
    def __init__(self, path: Path, index: dict[str, Any], checksums: Sequence[int]) -> None:
        if (size := damage.file_size(path)) != index["bytes"]:
            raise DamagedCheckpointError(
                f"{path} is {'truncated' if size < index['bytes'] else 'damaged'}: it has "
                f"{size} bytes and was written with {index['bytes']}."
            )
        self.path, self.size = path, size
        self.header_bytes, self._header_checksum = index["header"]
        if type(self.header_bytes) is not int or not 0 <= self.header_bytes <= size:
            raise ValueError(f"the header of {path.name} does not fit it")
        self._checksums = checksums
        self._header_verified, self._verified = False, bytearray(len(checksums))

    def verify_header(self, files: OpenFiles) -> None:
        if not self._header_verified:
            checksum = 0
            for at in range(0, self.header_bytes, SPAN_BYTES):
                data = self._read(files, at, min(SPAN_BYTES, self.header_bytes - at))
                checksum = zlib.crc32(data, checksum)
            if checksum != self._header_checksum:
                raise self._damaged("its header")
            self._header_verified = True

    def verify(self, files: OpenFiles, place: "Place", key: str) -> None:
        """Check the spans that hold a part of the tensor `key`, unless that has been done."""
        _, part, position, first_span = place
        span, end = first_span + part.begin // SPAN_BYTES, first_span + span_count(part.end)
        while (span := self._verified.find(False, span, end)) >= 0:
            run, at = slice(span, min(end, span + _SPANS_AT_ONCE)), (span - first_span) * SPAN_BYTES
            length = min((run.stop - span) * SPAN_BYTES, part.piece_bytes - at)
            found = of_spans(self._read(files, position + at, length))
            if found != list(self._checksums[run]):
                raise self._damaged(f"the values of {key}")
            self._verified[run] = [True] * len(found)

    def _read(self, files: OpenFiles, position: int, length: int) -> memoryview:
        data = np.empty(length, np.uint8).data
        files.read(self.path, position, data)
        return data

    def _damaged(self, what: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(
            f"{self.path} is damaged: the checksum of {what} does not match."
        )


class Place(NamedTuple):
    """Where a part's piece is stored."""

    file: RankFile
    part: Part
    position: int
    first_span: int
    """The number of the piece's first checksum among those of the file."""
