"""A caching allocator for training on a CPU, as torch has for a GPU."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault their pages in anew."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def empty_cache() -> None:
    """Give back what is free. For a change of work, whose tensors would not fit the old holes."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    applies = platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available()
    return ctypes.CDLL(None) if applies else None
