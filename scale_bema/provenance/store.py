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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.files import atomic_write

FORMAT_VERSION = 1
RECORDS = ".provenance"  # Not ".snapshot", which many NFS servers reserve.
MANIFEST = f"{RECORDS}/manifest.json"
STAGING_PREFIX = ".unfinished-snapshot-"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """A frozen copy of the code, as one launch took or found it."""

    path: Path
    manifest: Mapping[str, Any] = field(repr=False, compare=False)
    """The files' hashes, the commit, and this launch's packages, command, config and layout."""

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

    def entry(self) -> dict[str, Any]:
        """What the manifest says about the file."""
        if self.link:
            return {"link": os.fsdecode(self.data)}
        return {"sha256": hashlib.sha256(self.data).hexdigest(), "executable": self.executable}


def read_manifest(snapshot: Path) -> dict[str, Any]:
    path = snapshot / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The manifest {path} cannot be read: {error}") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version}; this release reads {FORMAT_VERSION}.")
    return manifest


def store(
    folder: Path,
    name: str,
    files: Mapping[str, File],
    manifest: Mapping[str, Any],
    has_other_code: Callable[[Path], bool],
) -> Snapshot:
    """Write the snapshot into `folder`, unless an intact copy is there, and record the launch."""
    folder.mkdir(parents=True, exist_ok=True)
    for copy in itertools.count(1):
        path = folder / (name if copy == 1 else f"{name}.{copy}")
        if not os.path.lexists(path) and _create(path, files, manifest):
            break
        if (path / MANIFEST).is_file() and _holds(path, files) and not has_other_code(path):
            _record_launch(path, manifest)
            break
        # It stays where it is: a job may be running from it, or someone's edits may be in it.
        logger.warning("The snapshot %s was changed after it was taken, and is not reused.", path)
    return Snapshot(path, manifest)


def _create(path: Path, files: Mapping[str, File], manifest: Mapping[str, Any]) -> bool:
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
        return
    mode = 0o777 if file.executable else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
        stream.write(file.data)


def _holds(folder: Path, files: Mapping[str, File]) -> bool:
    try:
        return all(_is_same(folder / name, file) for name, file in files.items())
    except OSError:
        return False


def _is_same(path: Path, file: File) -> bool:
    if file.link:
        return os.fsencode(path.readlink()) == file.data
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size != len(file.data):
        return False
    return (not file.executable or status.st_mode & stat.S_IXUSR > 0) and (
        path.read_bytes() == file.data
    )


def _record_launch(snapshot: Path, manifest: Mapping[str, Any]) -> None:
    """The manifest tells of the latest launch. Each has its own file too, so none needs a lock."""
    launch = manifest["launch"]
    stamp = re.sub(r"[^\dT]", "", launch["time"][:26])
    own = snapshot / RECORDS / "launches" / f"{stamp}-{uuid.uuid4().hex[:6]}.json"
    _write_json(own, {"version": FORMAT_VERSION, **launch})
    _write_json(snapshot / MANIFEST, manifest)


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(value, indent=1) + "\n")
