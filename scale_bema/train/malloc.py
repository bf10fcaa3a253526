"""Making glibc's malloc cache memory for training on a CPU, as torch's allocator does on a GPU.

Python has no binding for `mallopt`, and glibc reads its environment variables only at start-up.
"""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so each step would fault their pages in anew."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def empty_cache() -> None:
    """Return free memory to the system, before work whose tensors have other sizes."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    applies = platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available()
    return ctypes.CDLL(None) if applies else None
