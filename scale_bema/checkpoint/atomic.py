"""Folders that appear complete or not at all."""

import ctypes
import os
import secrets
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks

VISIBILITY_SECONDS = 60.0
"""How long a network file system may take to show one rank a folder that another has made."""

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(target: Path, *, shared: bool = True) -> Iterator[Path]:
    """Yield a hidden folder that replaces `target` if the block succeeds. All ranks call it.

    With `shared`, every rank must see it; otherwise rank 0 alone has to. The block must fail on
    all ranks or on none, which `ranks.raise_on_all_ranks` sees to.
    """
    first = ranks.rank() == 0
    target = target.resolve()
    staging = _hidden(target, "partial")
    action = f"Writing {target}"
    try:
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if first:
                recover(target)
                staging.mkdir(parents=True)
        if shared:
            check_shared(staging)
        yield staging
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if first:
                for path in (*staging.rglob("*"), staging):
                    _fsync(path)
                _replace(staging, target)
    finally:
        if first:
            shutil.rmtree(staging, ignore_errors=True)


def readable(target: Path) -> Path:
    """`target`, or where its last complete contents are if a kill interrupted their replacement."""
    previous = _hidden(target.resolve(), "previous")
    return previous if not target.exists() and previous.is_dir() else target


def recover(target: Path) -> None:
    """Tidy up after a write to `target` that was killed."""
    previous = _hidden(target, "previous")
    if previous.is_dir() and not target.exists():
        previous.rename(target)
    for leftover in (previous, _hidden(target, "partial")):
        if leftover.exists():
            discard(leftover)


def remove(target: Path) -> None:
    """Delete a folder so that it is never seen half deleted."""
    recover(target)
    discard(target.rename(_hidden(target, "partial")))


def discard(hidden: Path) -> None:
    """Delete a folder that no longer counts. What cannot be deleted moves out of the way."""
    try:
        shutil.rmtree(hidden)
    except OSError as error:
        rest = hidden.rename(hidden.with_name(f"{hidden.name}-{secrets.token_hex(4)}"))
        warnings.warn(f"{rest} is not needed, but could not be deleted: {error}", stacklevel=2)


def promote(complete: Path, target: Path) -> None:
    """Let a complete folder take the place of `target`."""
    recover(target)
    if target.exists():
        remove(target)
    complete.rename(target)
    _fsync(target.parent)


def _hidden(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{suffix}")


def check_renames(folder: Path) -> None:
    """Raise on every rank unless `staged` can work in `folder`, which need not exist yet."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing to {folder}"):
        if ranks.rank() != 0:
            return
        existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
        with tempfile.TemporaryDirectory(".probe", ".", existing, ignore_cleanup_errors=True) as at:
            trial = Path(at, "partial")
            (trial / "state").mkdir(parents=True)
            (trial / "state" / "file").touch()
            try:
                trial.rename(trial.with_name("complete"))
            except OSError as error:
                raise CheckpointError(
                    f"The file system of {folder} cannot rename a folder ({error.strerror}), as "
                    f"on a bucket mount. Checkpoints and exports need that to appear complete or "
                    f"not at all. Choose a folder on another file system, and copy from there."
                ) from error


def check_shared(folder: Path) -> None:
    """Raise on every rank unless all of them see the same `folder`."""
    if ranks.world_size() == 1:
        return
    token = folder / ranks.broadcast_object(f".shared-{secrets.token_hex(8)}")
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing to {folder}"):
        if ranks.rank() == 0:
            token.touch()
    deadline = time.monotonic() + VISIBILITY_SECONDS
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
        while not token.exists():
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Rank {ranks.rank()} cannot see what rank 0 wrote in {folder}: the "
                    f"ranks do not share a file system there. Nothing was saved; choose a folder "
                    f"that every machine mounts."
                )
            time.sleep(0.1)
    if ranks.rank() == 0:
        token.unlink()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(staging: Path, target: Path) -> None:
    if not target.exists():
        staging.rename(target)
    elif not _exchange(staging, target):
        previous = target.rename(_hidden(target, "previous"))
        staging.rename(target)
        previous.rename(staging)
    _fsync(target.parent)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders atomically. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0
