"""JSON files that carry their own checksum, so that a flipped digit cannot pass as a value."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from scale_bema.errors import CheckpointError

MAX_BYTES = 256 << 20
"""A million tensors take less than half of this."""


def write(path: Path, content: dict[str, Any]) -> int:
    """Write `content` with a `crc32` entry added, and return that checksum."""
    checksum = _checksum(content)
    with path.open("w", encoding="ascii") as file:
        file.write(json.dumps({**content, "crc32": checksum}))
        file.flush()
        os.fsync(file.fileno())
    return checksum


def read(path: Path) -> tuple[dict[str, Any], int]:
    """The content and the checksum of a file from `write`."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing.")
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        content = json.loads(path.read_bytes())
        checksum = content.pop("crc32")
        intact = checksum == _checksum(content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise CheckpointError(f"{path} is damaged: it is cut short or fails its checksum.")
    return content, checksum


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode("ascii"))
