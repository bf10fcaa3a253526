"""Writes snapshots to disk atomically, and checks an existing one before it is reused."""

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
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.provenance.manifest import (
    MANIFEST,
    RECORDS,
    FileEntry,
    Launch,
    Manifest,
    read_manifest,
)
from scale_bema.text import first_few

STAGING_PREFIX = ".unfinished-snapshot-"
_LAUNCH_VERSION = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """A frozen copy of the code, which this launch has taken or reused."""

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
    original: bytes | None = field(default=None, repr=False)
    """The bytes before redaction, if `data` was redacted."""

    def entry(self) -> FileEntry:
        if self.link:
            return {"link": os.fsdecode(self.data)}
        return {"sha256": hashlib.sha256(self.data).hexdigest(), "executable": self.executable}


def read_file(path: str) -> bytes:
    """For a small file, this takes a third of the time of `Path.read_bytes`."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()


def write_snapshot(
    target: Path,
    files: Mapping[str, File],
    manifest: Manifest,
    has_other_code: Callable[[Path], bool],
) -> Snapshot:
    """Write the snapshot at `target`, unless an intact copy is there, and record the launch."""
    for copy in itertools.count(1):
        path = target if copy == 1 else target.with_name(f"{target.name}.{copy}")
        if not os.path.lexists(path) and _create(path, files, manifest):
            break
        unchanged = (_is_same(f"{path}/{name}", file.entry()) for name, file in files.items())
        if (path / MANIFEST).is_file() and all(unchanged) and not has_other_code(path):
            _record_launch(path, manifest.launch)
            _write_json(path / MANIFEST, manifest.to_json())
            break
        # The changed copy is kept: a job may be running from it, or it may hold someone's edits.
        logger.warning("The snapshot %s was changed after it was taken, and is not reused.", path)
    return Snapshot(path, manifest)


def write_named_snapshot(path: Path, files: Mapping[str, File], manifest: Manifest) -> Snapshot:
    """Write the snapshot at `path`, unless any snapshot is there, and record the launch."""
    if not os.path.lexists(path) and _create(path, files, manifest):
        return Snapshot(path, manifest)
    if not (path / MANIFEST).is_file():
        raise InputError(f"{path} exists and has no {MANIFEST}. Move it, or choose another name.")
    stored = read_manifest(path)
    # The user chose this name, so an edited copy cannot be replaced by a fresh one beside it.
    if edited := [n for n, entry in stored.files.items() if not _is_same(f"{path}/{n}", entry)]:
        logger.warning("These were changed in %s after it was taken: %s", path, first_few(edited))
    _record_launch(path, manifest.launch)
    return Snapshot(path, replace(stored, launch=manifest.launch))


def _create(path: Path, files: Mapping[str, File], manifest: Manifest) -> bool:
    """Write to a staging folder, then rename it. False if another process took the name first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(STAGING_PREFIX + uuid.uuid4().hex)
    try:
        for folder in {name.rpartition("/")[0] for name in files}:
            (staging / folder).mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            _write(f"{staging}/{name}", file)
        _record_launch(staging, manifest.launch)
        _write_json(staging / MANIFEST, manifest.to_json())
        staging.rename(path)
    except OSError:
        if not path.is_dir():
            raise
        return False
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return True


def _write(path: str, file: File) -> None:
    if file.link:
        Path(path).symlink_to(os.fsdecode(file.data))
        return
    mode = 0o777 if file.executable else 0o666
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as copy:
        copy.write(file.data)


def _is_same(path: str, entry: FileEntry) -> bool:
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            return File(os.fsencode(Path(path).readlink()), link=True).entry() == entry
        # Some file systems mark every file executable, so only a lost bit counts as a change.
        executable = bool(entry.get("executable") and mode & stat.S_IXUSR)
        return stat.S_ISREG(mode) and File(read_file(path), executable).entry() == entry
    except OSError:
        return False


def _record_launch(snapshot: Path, launch: Launch) -> None:
    """Each launch writes a file of its own, so no lock is needed."""
    stamp = re.sub(r"[^\dT]", "", launch.time[:26])
    path = snapshot / RECORDS / "launches" / f"{stamp}-{uuid.uuid4().hex[:6]}.json"
    _write_json(path, {"version": _LAUNCH_VERSION, **asdict(launch)})


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(fields, indent=1) + "\n")
