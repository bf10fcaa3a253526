"""The folders that the cache consists of. Each appears whole, by a rename, and never changes.

There is no lock, so no job waits for another and any file system will do. Two jobs that make the
same entry at once write the same bytes, and the first to finish wins.
"""

import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from scale_bema.checkpoint import atomic, checksummed_json
from scale_bema.errors import DamagedCheckpointError

Facts = dict[str, Any]
MANIFEST = "entry.json"


def read(entry: Path) -> Facts | None:
    """What its writer returned, or None. An entry whose files were cut or purged is deleted."""
    if not entry.exists():
        return None
    with suppress(DamagedCheckpointError, FileNotFoundError):
        manifest, _ = checksummed_json.read(entry / MANIFEST)
        if all((entry / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest["facts"]
    discard(entry)
    return None


def read_or_make(entry: Path, write: Callable[[Path], Facts]) -> Facts:
    """`write` fills a folder. It may keep work in that folder's parent, which outlasts a kill."""
    if (facts := read(entry)) is not None:
        return facts
    work = entry.with_name(f"{entry.name}.partial")
    staging = work / uuid.uuid4().hex
    try:
        staging.mkdir(parents=True)
        facts = write(staging)
        for file in staging.iterdir():
            atomic.fsync(file)
        sizes = {file.name: file.stat().st_size for file in staging.iterdir()}
        checksummed_json.write(staging / MANIFEST, {"facts": facts, "sizes": sizes})
        staging.rename(entry)
    except Exception:
        # Another job may have finished first, and deleted the work.
        if (facts := read(entry)) is None:
            raise
    finally:
        discard(work)
    return facts


def mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r"))


def discard(folder: Path) -> None:
    """By a rename first, so that no other job finds half of it."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(f"deleted-{uuid.uuid4().hex}")))
