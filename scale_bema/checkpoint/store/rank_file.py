"""One rank's data file, with the checksums that its index has for it."""

import ctypes
import errno
import math
import mmap
import os
import resource
import weakref
import zlib
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from scale_bema.checkpoint import integrity
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import DamagedCheckpointError
from scale_bema.sharding.shard import Region, Shape, Shard, TensorSpec

# JOINED checkpoint.store.open_files:
# Files that are opened once and read many times, even if they outnumber `ulimit -n`.
#
# A tensor may have a piece in the file of every rank. Closing some files to make room for others
# would then mean opening each of them again for each tensor.

MAX_MAPPINGS = 1 << 15
"""Half of the mappings that Linux allows a process by default."""

_MADV_POPULATE_READ = 22
_HUGE_PAGE = 2 << 20

# Python's own mmap keeps a descriptor for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = c_void_p, c_size_t
_libc.madvise.argtypes = c_void_p, c_size_t, c_int


class _Descriptor:
    alive: ClassVar[weakref.WeakSet["_Descriptor"]] = weakref.WeakSet()

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)
        self.alive.add(self)

    def read(self, position: int, out: memoryview) -> int:
        return os.preadv(self.number, [out], position)


class _Mapping:
    """Keeps a file readable after its descriptor is closed."""

    alive: ClassVar[weakref.WeakSet["_Mapping"]] = weakref.WeakSet()

    def __init__(self, file: _Descriptor) -> None:
        self._size = os.fstat(file.number).st_size
        self._address = _libc.mmap(0, self._size, mmap.PROT_READ, mmap.MAP_SHARED, file.number, 0)
        if self._address == -1:
            raise OSError(ctypes.get_errno(), "mmap failed")
        weakref.finalize(self, _libc.munmap, self._address, self._size)
        self.alive.add(self)

    def read(self, position: int, out: memoryview) -> int:
        if (count := min(len(out), self._size - position)) <= 0:
            return 0
        before = position % mmap.PAGESIZE
        pages = self._address + position - before, before + count
        # A page that cannot be read fails here, where the copy would end the process with SIGBUS.
        # Linux before 5.14 does not know this advice, and answers EINVAL.
        if _libc.madvise(*pages, _MADV_POPULATE_READ) and ctypes.get_errno() != errno.EINVAL:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        start = ctypes.byref(ctypes.c_char.from_buffer(out))
        ctypes.memmove(start, self._address + position, count)
        # Or all that was ever read would count as resident. The kernel also maps nearby pages.
        first = position - position % _HUGE_PAGE
        end = min(self._size, position + count + _HUGE_PAGE)
        _libc.madvise(self._address + first, end - first, mmap.MADV_DONTNEED)
        return count


class OpenFiles:
    """Closes its files when it is no longer referred to."""

    def __init__(self) -> None:
        self._files: dict[Path, _Descriptor | _Mapping] = {}

    def read(self, path: Path, position: int, out: memoryview) -> None:
        """Fill `out` with the bytes at `position`."""
        file = self._files.get(path) or self._open(path)
        while out:
            if not (count := file.read(position, out)):
                raise DamagedCheckpointError(f"{path} was cut short while it was being read.")
            position, out = position + count, out[count:]

    def _open(self, path: Path) -> _Descriptor | _Mapping:
        file = _Descriptor(path)
        # The rest of the process needs descriptors too, such as one for each peer of a collective.
        if len(_Descriptor.alive) <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            return self._files.setdefault(path, file)
        if len(_Mapping.alive) < MAX_MAPPINGS:
            try:
                return self._files.setdefault(path, _Mapping(file))
            except OSError:  # some FUSE mounts cannot map files
                return file
        return file


# JOINED checkpoint.store.checksums:
# The CRC-32 of each span of a piece.

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # the hook needs only torch and numpy; zlib gives the same values, more slowly
    from zlib import crc32

SPAN_BYTES = 1 << 18
"""The bytes that one checksum covers. Few, so that a rank verifies little more than it reads."""


def span_count(nbytes: Any) -> Any:
    """Takes a number or an array of them."""
    return -(-nbytes // SPAN_BYTES)


def of_spans(data: memoryview) -> list[int]:
    return [crc32(data[at : at + SPAN_BYTES]) for at in range(0, len(data), SPAN_BYTES)]


# JOINED checkpoint.store.layout:
# How one tensor is cut into stored pieces, and which parts of them make up a box.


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


# JOINED checkpoint.store.rank_file:
# One rank's data file, with the checksums that its index has for it.

_SPANS_AT_ONCE = 16
"""Enough to make the calls cheap, and few enough to stay in a cache."""


def stem_of(rank: int) -> str:
    return f"rank-{rank:05d}"


def read_index(folder: Path, stem: str, checksum: int) -> tuple[Path, dict[str, Any]]:
    """The path of a data file, and its index, which must have the manifest's `checksum`."""
    path = folder / f"{Path(stem).name}.json"
    index, found = integrity.read(path)
    if found != checksum:
        raise DamagedCheckpointError(f"{path} belongs to another checkpoint.")
    return path.with_suffix(".safetensors"), index


class RankFile:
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
