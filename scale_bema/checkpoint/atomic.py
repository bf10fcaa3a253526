"""Folders that appear complete or not at all, however many jobs write them.

Each write has a hidden name of its own, and a folder is renamed before it is deleted. Of two jobs
that rename one folder only one succeeds, so what one job deletes, no other can put in place.
"""

import ctypes
import errno
import os
import re
import secrets
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from scale_bema.errors import CheckpointError
from scale_bema.parallel import lock, ranks

VISIBILITY_SECONDS = 60.0
"""How long a network file system may take to show one rank a folder that another has made."""

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_LOCK_SUFFIX = ".partial-lock"

# Earlier releases wrote no stamp, and put a number after a folder that they could not delete.
_HIDDEN = re.compile(
    r"\.(?P<target>.+?)(?P<stamp>\.[0-9a-f]{24})?"
    r"\.(?P<kind>(partial|previous)(-[0-9a-f]{8}|-lock)?)"
)


@contextmanager
def staged(target: Path, *, shared: bool = True) -> Iterator[Path]:
    """Yield a hidden folder that replaces `target` if the block succeeds. All ranks call it.

    With `shared`, every rank must see it; otherwise rank 0 alone has to. The block must fail on
    all ranks or on none, which `ranks.raise_on_all_ranks` sees to.
    """
    is_rank_0 = ranks.rank() == 0
    given, target = target, target.resolve()
    staging = target.with_name(ranks.broadcast_object(_hidden(target, "partial").name))
    action = f"Writing {target}"
    with ExitStack() as held:
        with ranks.raise_on_all_ranks(CheckpointError, action):
            if is_rank_0:
                lock.check_folders_of(given)
                recover(target)
                # It keeps other jobs from taking `staging` for what a killed write has left.
                in_use = held.enter_context(lock.Lock(staging.with_suffix(_LOCK_SUFFIX)))
                staging.mkdir()
                held.callback(_discard, staging, target)
        if shared:
            check_shared(staging)
        yield staging
        with ranks.raise_on_all_ranks(CheckpointError, action), held:
            if is_rank_0:
                # If another job has deleted `staging` meanwhile, it holds only the later files.
                in_use.check()
                for path in (*staging.rglob("*"), staging):
                    fsync(path)
                lock.check_folders_of(given)
                _replace(staging, target)


def readable(target: Path) -> Path:
    """`target`, or where its last complete contents are if a kill interrupted their replacement."""
    if not target.exists() and (previous := _previous(target.resolve())):
        return previous[-1]
    return target


def unfinished(folder: Path) -> set[Path]:
    """The targets in `folder` that have something for `recover` to tidy."""
    return {folder / name["target"] for name in _hidden_names(folder)}


def recover(target: Path) -> None:
    """Tidy up after writes to `target` that were killed."""
    lock.check_folders_of(target)
    _settle(target)
    for name in _hidden_names(target.parent):
        if name["target"] == target.name and name["kind"] != "previous":
            leftover = target.with_name(name.string)
            if not lock.live_holder(leftover.with_suffix(_LOCK_SUFFIX)):
                _discard(leftover, target)


def remove(target: Path) -> None:
    """Delete a folder so that it is never seen half deleted."""
    recover(target)
    _discard(target, target)


def promote(complete: Path, target: Path) -> None:
    """Let a complete folder take the place of `target`."""
    recover(target)
    # An exchange would leave the old contents at `complete`, which readers take for the newer one.
    _replace_by_renames(complete, target)
    fsync(target.parent)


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
        token.unlink(missing_ok=True)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hidden(target: Path, kind: str) -> Path:
    """A name that is used only once, and that sorts by time.

    A "partial" folder counts for nothing, and has a lock beside it while it is being written.
    A "previous" one is a whole `target`, moved aside.
    """
    return target.with_name(f".{target.name}.{time.time_ns():016x}{secrets.token_hex(4)}.{kind}")


def _hidden_names(folder: Path) -> list[re.Match[str]]:
    """Oldest first."""
    names = (_HIDDEN.fullmatch(path.name) for path in folder.glob(".*"))
    return sorted(filter(None, names), key=lambda name: name["stamp"] or "")


def _previous(target: Path) -> list[Path]:
    return [
        target.with_name(name.string)
        for name in _hidden_names(target.parent)
        if name["target"] == target.name and name["kind"] == "previous"
    ]


def _settle(target: Path) -> None:
    """Put the newest previous contents back if `target` is missing, and delete the others."""
    # Listed before `target` is checked, so that one set aside meanwhile by another job is kept.
    previous = _previous(target)
    if previous and not target.exists():
        with suppress(FileNotFoundError):  # another job was quicker
            _rename_if_free(previous[-1], target)
    if target.exists():
        for folder in previous:
            _discard(folder, target)


def _discard(folder: Path, target: Path) -> None:
    """Delete a folder, unless another job is quicker. `recover(target)` tries a failure again."""
    with suppress(OSError):
        folder = folder.rename(_hidden(target, "partial"))
        shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        warnings.warn(f"{folder} is not needed, but could not be deleted.", stacklevel=2)


def _replace(staging: Path, target: Path) -> None:
    if not _exchange(staging, target):
        _replace_by_renames(staging, target)
    fsync(target.parent)


def _replace_by_renames(complete: Path, target: Path) -> None:
    try:
        while target.exists() or not _rename_if_free(complete, target):
            with suppress(FileNotFoundError):  # another job was quicker
                target.rename(_hidden(target, "previous"))
    finally:
        _settle(target)


def _rename_if_free(folder: Path, target: Path) -> bool:
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders atomically. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0
