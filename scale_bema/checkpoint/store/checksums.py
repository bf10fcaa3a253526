"""The CRC-32 of each span of a piece."""

from typing import Any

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
