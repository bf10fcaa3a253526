"""The CRC-32 of each span of a piece, from `_crc32.c` if it was built and else from zlib."""

import ctypes
import functools
import zlib
from ctypes import c_char, c_int64, c_uint32
from importlib.util import find_spec
from typing import Any

SPAN_BYTES = 1 << 18
"""The bytes that one checksum covers. Few, so that a rank verifies little more than it reads."""

_SHORT = 1 << 13
"""Up to this many bytes, zlib is done before a call through ctypes has begun."""


@functools.cache
def library() -> ctypes.CDLL | None:
    spec = find_spec("scale_bema.checkpoint.store._crc32")
    loaded = ctypes.CDLL(spec.origin) if spec else None
    return loaded if loaded and loaded.supported() else None


def span_count(nbytes: Any) -> Any:
    """Takes a number or an array of them."""
    return -(-nbytes // SPAN_BYTES)


def of_spans(data: memoryview) -> list[int]:
    """Both ways release the GIL. ctypes takes the address only of writable memory."""
    if len(data) <= _SHORT or (code := library()) is None:
        return [zlib.crc32(data[at : at + SPAN_BYTES]) for at in range(0, len(data), SPAN_BYTES)]
    out = (c_uint32 * span_count(len(data)))()
    start = ctypes.byref(c_char.from_buffer(data))
    code.crc32_of_spans(start, c_int64(len(data)), c_int64(SPAN_BYTES), out)
    return out[:]
