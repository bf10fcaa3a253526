"""Telling a damaged checkpoint from a failed read, and JSON files that carry their own checksum.

The trainer sets a damaged checkpoint aside and resumes from an older one. So a fault that may pass,
such as an I/O error, must never count as damage.
"""

import json
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scale_bema.errors import CheckpointError, DamagedCheckpointError

MAX_BYTES = 256 << 20
"""The limit on a manifest or an index. A million tensors take less than half of this."""


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Surround reads of `folder`. A missing file is damage, and any other `OSError` is not."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedCheckpointError(f"{error.filename or folder} is missing.") from error
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error}") from error


@contextmanager
def parsing(folder: Path) -> Iterator[None]:
    """Surround code that only interprets a manifest or an index, so that any error is damage."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DamagedCheckpointError(f"{folder} is not a valid store: {error!r:.300}.") from error


def file_size(path: Path) -> int:
    """The size of a file that must exist. `Path.is_file` would take an I/O error for damage."""
    with reading(path.parent):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise DamagedCheckpointError(f"{path} is not a file.")
    return status.st_size


def write_json(path: Path, content: dict[str, Any]) -> int:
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


def read_json(path: Path) -> tuple[dict[str, Any], int]:
    """The content and the checksum of a file from `write_json`."""
    if file_size(path) > MAX_BYTES:
        raise DamagedCheckpointError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    with reading(path.parent):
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
