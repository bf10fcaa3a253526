"""JSON files that carry their own checksum, so that a flipped digit cannot pass as a value."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from scale_bema.checkpoint import damage
from scale_bema.errors import CheckpointError, DamagedCheckpointError

MAX_BYTES = 256 << 20
"""A million tensors take less than half of this."""


def write(path: Path, content: dict[str, Any]) -> int:
    """Write `content` with a `crc32` entry added, and return that checksum."""
    text = json.dumps(content).encode()
    checksum = zlib.crc32(text)
    text = text[:-1] + _ending(checksum)
    if len(text) > MAX_BYTES:
        raise CheckpointError(f"{path} would be larger than the limit of {MAX_BYTES >> 20} MiB.")
    with path.open("wb") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def read(path: Path) -> tuple[dict[str, Any], int]:
    """The content and the checksum of a file from `write`."""
    if damage.file_size(path) > MAX_BYTES:
        raise DamagedCheckpointError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    with damage.reading(path.parent):
        text = path.read_bytes()
    try:
        content = json.loads(text)
        checksum = content.pop("crc32")
        # Encoding it again is slow, and needed only if a tool has changed the white space.
        intact = checksum == zlib.crc32(text.removesuffix(_ending(checksum)) + b"}")
        intact = intact or checksum == zlib.crc32(json.dumps(content).encode())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise DamagedCheckpointError(f"{path} is damaged: it is cut short or fails its checksum.")
    return content, checksum


def _ending(checksum: int) -> bytes:
    return f', "crc32": {checksum}}}'.encode()
