"""One rank's files in a store: the data, and an index with a checksum for each span of it."""

import os
import resource
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from io import FileIO
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from scale_bema.checkpoint import integrity
from scale_bema.errors import DamagedCheckpointError
from scale_bema.sharding.shard import Region, Shape

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # the hook needs only torch and numpy; zlib gives the same values, more slowly
    from zlib import crc32

SPAN_BYTES = 1 << 18
"""The bytes that one checksum covers. Few, so that a rank verifies little more than it reads."""
_SPANS_AT_ONCE = 16
"""Enough to make the calls cheap, and few enough to stay in a cache."""


def span_count(nbytes: Any) -> Any:
    """The spans of a piece of `nbytes`, which may also be an array of sizes."""
    return -(-nbytes // SPAN_BYTES)


def span_checksums(data: memoryview) -> list[int]:
    """The CRC-32 of each span of `data`."""
    return [crc32(data[at : at + SPAN_BYTES]) for at in range(0, len(data), SPAN_BYTES)]


def stem_of(rank: int) -> str:
    return f"rank-{rank:05d}"


def read_index(folder: Path, stem: str, checksum: int) -> tuple[Path, dict[str, Any]]:
    """The path of a data file, and its index, which must have the manifest's `checksum`."""
    path = folder / f"{Path(stem).name}.json"
    index, found = integrity.read_json(path)
    if found != checksum:
        raise DamagedCheckpointError(f"{path} belongs to another checkpoint.")
    return path.with_suffix(".safetensors"), index


class Part(NamedTuple):
    """The elements that a stored piece and a wanted box have in common."""

    piece: int
    """The piece's number among those of its tensor."""
    piece_size: Shape
    piece_bytes: int
    in_piece: Region
    in_box: Region
    nbytes: int
    begin: int
    end: int
    """`begin:end` are the bytes of the piece from the part's first element to its last."""


class Place(NamedTuple):
    """Where a part's piece is stored."""

    file: "RankFile"
    part: Part
    position: int
    first_span: int
    """The number of the piece's first checksum among those of the file."""


class OpenFiles:
    """Keeps data files open until this object is dropped.

    A tensor may have a piece in every rank's file, and on a network file system it would be slow
    to open each of those again for each tensor.
    """

    _kept: ClassVar[weakref.WeakSet[FileIO]] = weakref.WeakSet()
    """By all stores of this process."""

    def __init__(self) -> None:
        self._files: dict[Path, FileIO] = {}
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close)

    def read(self, path: Path, position: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `position`."""
        if path not in self._files and _can_keep_open(len(self._kept) + 1):
            self._files[path] = self._closing.enter_context(path.open("rb", buffering=0))
            self._kept.add(self._files[path])
        kept = self._files.get(path)
        with nullcontext(kept) if kept else path.open("rb", buffering=0) as file:
            while out:
                count = os.preadv(file.fileno(), [out], position)
                if not count:
                    raise DamagedCheckpointError(f"{path} was cut short while it was being read.")
                position, out = position + count, out[count:]


def _can_keep_open(files: int) -> bool:
    """Whether that many files fit in a quarter of `ulimit -n`, whose soft limit is raised for them.

    The rest of the process needs descriptors too, such as one for each peer of a collective.
    """
    needed = 4 * files
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed <= soft:
        return True
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except ValueError:  # above the hard limit
        return False
    return True


class RankFile:
    """A data file whose spans are each verified once, when they are first read."""

    def __init__(self, path: Path, index: dict[str, Any], checksums: Sequence[int]) -> None:
        if (size := integrity.file_size(path)) != index["bytes"]:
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
                checksum = crc32(data, checksum)
            if checksum != self._header_checksum:
                raise self._damaged("its header")
            self._header_verified = True

    def verify(self, files: OpenFiles, place: Place, key: str) -> None:
        """Check the spans that hold a part of the tensor `key`, unless that has been done."""
        _, part, position, first_span = place
        span = first_span + part.begin // SPAN_BYTES
        end = first_span + span_count(part.end)
        while (span := self._verified.find(False, span, end)) >= 0:
            run = slice(span, min(end, span + _SPANS_AT_ONCE))
            in_piece = (span - first_span) * SPAN_BYTES
            length = min((run.stop - span) * SPAN_BYTES, part.piece_bytes - in_piece)
            found = span_checksums(self._read(files, position + in_piece, length))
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
