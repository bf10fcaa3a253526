"""Files that are opened once and read many times, even if they outnumber `ulimit -n`.

A tensor may have a piece in the file of every rank. Closing some files to make room for others
would then mean opening each of them again for each tensor.
"""

import ctypes
import errno
import mmap
import os
import resource
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import ClassVar

from scale_bema.errors import DamagedCheckpointError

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
