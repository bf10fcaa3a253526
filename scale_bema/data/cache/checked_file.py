"""A memory-mapped file of arrays and JSON, whose every block is checked when it is read.

Checking a whole file on opening it would make each launch as slow as the data is large. The layout:

    sections | JSON: where each section lies | CRC-32 of each block of all that | two lengths
"""

import json
import mmap
import os
import struct
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

BLOCK = 4096
CRC = struct.Struct("<I")
LENGTHS = struct.Struct("<QQ")
"""Where the sections end, and where the JSON after them ends."""


class Damaged(Exception):
    def __init__(self, path: Path, inode: int) -> None:
        super().__init__(f"{path} is damaged")
        self._path, self._inode = path, inode

    def discard(self) -> None:
        """Delete the file, unless another process has already made it again."""
        with suppress(FileNotFoundError):
            if self._path.stat().st_ino == self._inode:
                self._path.unlink()
                warnings.warn(f"{self}, and is made again.", stacklevel=2)


class Writer:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._sections: dict[str, tuple[int, int]] = {}
        self._start, self._crcs, self._unfinished_block = 0, bytearray(), b""

    def write(self, data: bytes | memoryview) -> None:
        """Add to the section that the next `add` names."""
        self._file.write(data)
        pending = self._unfinished_block + data
        whole = len(pending) - len(pending) % BLOCK
        for start in range(0, whole, BLOCK):
            self._add_crc(pending[start : start + BLOCK])
        self._unfinished_block = pending[whole:]

    def add(self, section: str, data: bytes = b"") -> None:
        self.write(data)
        self._sections[section] = self._start, self._file.tell()
        self._start = self._file.tell()

    def add_json(self, section: str, value: Any) -> None:
        self.add(section, json.dumps(value).encode())

    def finish(self) -> None:
        self.write(json.dumps(self._sections).encode())
        self._add_crc(self._unfinished_block)
        self._file.write(self._crcs + LENGTHS.pack(self._start, self._file.tell()))

    def _add_crc(self, block: bytes) -> None:
        self._crcs += _crc(self._name, len(self._crcs) // CRC.size, block)


class CheckedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            self._inode = stat.st_ino
            self._require(stat.st_size > LENGTHS.size)
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._map.madvise(mmap.MADV_RANDOM)  # Examples are read in a shuffled order.
        start, self._end = LENGTHS.unpack(self._map[-LENGTHS.size :])
        crcs = CRC.size * (self._end // BLOCK + 1)
        self._require(start < self._end == len(self._map) - crcs - LENGTHS.size)
        try:
            self._sections = json.loads(self.read(start, self._end))
        except ValueError:
            raise Damaged(path, self._inode) from None

    def read(self, start: int, end: int) -> bytes:
        for number in range(start // BLOCK, end // BLOCK + 1):
            block = self._map[number * BLOCK : min((number + 1) * BLOCK, self._end)]
            at = self._end + number * CRC.size
            self._require(_crc(self.path.name, number, block) == self._map[at : at + CRC.size])
        return self._map[start:end]

    def json(self, section: str) -> Any:
        return json.loads(self.read(*self._sections[section]))

    def array(self, section: str, dtype: Any) -> "CheckedArray":
        start, end = self._sections[section]
        return CheckedArray(self, start, end, np.dtype(dtype))

    def _require(self, intact: bool) -> None:
        if not intact:
            raise Damaged(self.path, self._inode)


class CheckedArray:
    """Takes an index or a slice without a step, and reads only that."""

    def __init__(self, file: CheckedFile, start: int, end: int, dtype: np.dtype) -> None:
        self._file, self._dtype = file, dtype
        self._offsets = range(start, end, dtype.itemsize)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            offsets = self._offsets[index]
            return np.frombuffer(self._file.read(offsets.start, offsets.stop), self._dtype)
        start = self._offsets[index]
        return np.frombuffer(self._file.read(start, start + self._dtype.itemsize), self._dtype)[0]


def _crc(name: str, number: int, block: bytes) -> bytes:
    """It covers the block's place too, so that a whole block or file cannot pass for another."""
    return CRC.pack(zlib.crc32(block, zlib.crc32(f"{name} {number}".encode())))
