"""Telling what is wrong with stored files from what is wrong with reading them.

The trainer sets a damaged checkpoint aside, so a fault that may pass must never count as damage.
"""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scale_bema.errors import CheckpointError, DamagedCheckpointError


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """For a block that reads files of `folder`."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedCheckpointError(f"{error.filename or folder} is missing.") from error
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error}") from error


@contextmanager
def parsing(folder: Path) -> Iterator[None]:
    """For a block that interprets a manifest or an index, and does nothing else that can fail."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DamagedCheckpointError(f"{folder} is not a valid store: {error!r:.300}.") from error


def file_size(path: Path) -> int:
    """`Path.is_file` would not do: it takes some failures of the file system for a missing file."""
    with reading(path.parent):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise DamagedCheckpointError(f"{path} is not a file.")
    return status.st_size
