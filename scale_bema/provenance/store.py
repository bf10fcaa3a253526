"""Snapshots on disk: named by content, complete or absent, and checked before they are reused."""

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from scale_bema.files import atomic_write
from scale_bema.provenance.manifest import FORMAT_VERSION, MANIFEST, RECORDS, FileEntry, Manifest

STAGING_PREFIX = ".unfinished-snapshot-"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """A frozen copy of the code, as one launch took or found it."""

    path: Path
    record: Manifest = field(repr=False, compare=False)

    @property
    def manifest(self) -> Mapping[str, Any]:
        """The files' hashes, the commit and this launch, as `manifest.json` stores them."""
        return self.record.to_json()

    @property
    def name(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class File:
    data: bytes
    """A link's data is its target."""
    executable: bool = False
    link: bool = False
    redacted: bool = False

    def entry(self) -> FileEntry:
        if self.link:
            return {"link": os.fsdecode(self.data)}
        return {"sha256": hashlib.sha256(self.data).hexdigest(), "executable": self.executable}


def write_snapshot(
    target: Path,
    files: Mapping[str, File],
    manifest: Manifest,
    has_other_code: Callable[[Path], bool],
) -> Snapshot:
    """Write the snapshot at `target`, unless an intact copy is there, and record the launch."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for copy in itertools.count(1):
        path = target if copy == 1 else target.with_name(f"{target.name}.{copy}")
        if not os.path.lexists(path) and _create(path, files, manifest):
            break
        if _is_intact(path, files) and not has_other_code(path):
            _record_launch(path, manifest)
            break
        # It stays where it is: a job may be running from it, or someone's edits may be in it.
        logger.warning("The snapshot %s was changed after it was taken, and is not reused.", path)
    return Snapshot(path, manifest)


def _create(path: Path, files: Mapping[str, File], manifest: Manifest) -> bool:
    """False if another process has just made the same snapshot."""
    staging = path.with_name(STAGING_PREFIX + uuid.uuid4().hex)
    try:
        for name, file in files.items():
            _write(staging / name, file)
        _record_launch(staging, manifest)
        staging.rename(path)
    except OSError:
        if not path.is_dir():
            raise
        return False
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return True


def _write(path: Path, file: File) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if file.link:
        path.symlink_to(os.fsdecode(file.data))
    else:
        path.touch(0o777 if file.executable else 0o666, exist_ok=False)
        path.write_bytes(file.data)


def _is_intact(snapshot: Path, files: Mapping[str, File]) -> bool:
    try:
        unchanged = (_is_same(snapshot / name, file) for name, file in files.items())
        return (snapshot / MANIFEST).is_file() and all(unchanged)
    except OSError:
        return False


def _is_same(path: Path, file: File) -> bool:
    if file.link:
        return os.fsencode(path.readlink()) == file.data
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or (file.executable and not status.st_mode & stat.S_IXUSR):
        return False
    return status.st_size == len(file.data) and path.read_bytes() == file.data


def _record_launch(snapshot: Path, manifest: Manifest) -> None:
    """The manifest holds the latest launch. Each launch also gets a file, so none needs a lock."""
    stamp = re.sub(r"[^\dT]", "", manifest.launch.time[:26])
    launch_file = f"{RECORDS}/launches/{stamp}-{uuid.uuid4().hex[:6]}.json"
    launch = {"version": FORMAT_VERSION, **asdict(manifest.launch)}
    for name, fields in ((launch_file, launch), (MANIFEST, manifest.to_json())):
        with atomic_write(snapshot / name) as partial:
            partial.write_text(json.dumps(fields, indent=1) + "\n")
