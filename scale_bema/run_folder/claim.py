"""The run's folder: one job at a time, and nothing in it overwritten by another run."""

import errno
import fcntl
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scale_bema import file_names
from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError, InputError
from scale_bema.file_names import CHECKPOINTS, CONFIG, MODELS
from scale_bema.files import atomic_write
from scale_bema.parallel import ranks
from scale_bema.run_folder import retention, steps

CONFIG_HEADER = "# The resolved settings of a scale_bema run. Format version 2.\n"
"""Starts a run's config file, and marks the folder as one that the trainer may write to."""


@contextmanager
def claimed(folder: Path) -> Iterator[list[Path]]:
    """Hold `folder` for this job, and yield its checkpoints, newest first. Every rank calls it."""
    with ExitStack() as held:
        found = []
        with ranks.raise_on_all_ranks(InputError, f"Opening {folder}"):
            if ranks.rank() == 0:
                _refuse_foreign_files(folder)
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(folder))
                found = held.enter_context(_taken_over(folder))
        # Fail now, and not hours later at the first checkpoint.
        atomic.check_shared(folder)
        atomic.check_renames(folder / CHECKPOINTS)
        yield ranks.broadcast_object(found)


def write_text(path: Path, text: str) -> None:
    """Rank 0 replaces the file in one step. Every rank calls it."""
    with ranks.raise_on_all_ranks(InputError, f"Writing {path}"):
        if ranks.rank() == 0:
            atomic.check_guards()
            with atomic_write(path) as partial:
                partial.write_text(text, encoding="utf-8")


def _refuse_foreign_files(folder: Path) -> None:
    config, marker = folder / CONFIG, CONFIG_HEADER.partition(".")[0].encode()  # of any version
    if config.is_file() and config.read_bytes().startswith(marker):
        return
    records = (file_names.STOPPED, file_names.METRICS, file_names.TENSORBOARD)
    for name in (*MODELS, CHECKPOINTS, CONFIG, *records):
        if (folder / name).exists():
            raise InputError(
                f"{folder} already has {name}, and is not a run of this trainer. "
                f"Choose another --output_dir."
            )


def _recover(folder: Path) -> list[Path]:
    """Delete what killed writes left behind, and return the checkpoints, newest first."""
    retention.tidy(folder / CHECKPOINTS)
    (folder / file_names.STOPPED).unlink(missing_ok=True)
    for name in MODELS:
        atomic.recover(folder / name)
    if found := steps.checkpoints(folder / CHECKPOINTS):
        return [*reversed(found.values())]
    if any((folder / name).exists() for name in MODELS):
        raise InputError(
            f"{folder} holds a finished model and no checkpoint to go on from, so training there "
            f"would overwrite it. Choose another --output_dir."
        )
    return []


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel drops this lock when its process dies, so it is never stale."""
    with (folder / file_names.LOCK).open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise InputError(
                f"Another job, on {file.read(255) or 'some machine'}, is running in {folder}. "
                f"Wait for it to end, or choose another --output_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        file.truncate(0)
        file.write(socket.gethostname())
        file.flush()
        yield


@contextmanager
def _taken_over(folder: Path) -> Iterator[list[Path]]:
    """Sign the folder, tidy it and yield its checkpoints.

    Where locks do not reach from one job to another, the later job gets the folder. The earlier
    one finds that one's signature, and stops before it replaces or deletes anything.
    """
    path = folder.absolute() / file_names.OWNER
    earlier, signature = _signature(path), f"{secrets.token_hex(4)} on {socket.gethostname()}"
    has_written = False

    def check() -> None:
        nonlocal has_written
        has_written = True
        if (found := _signature(path)) and found != signature:
            raise CheckpointError(
                f"Another job ({found}) has taken over {folder}, where the file system's locks "
                f"could not refuse it. This job stops, and leaves the folder to that one."
            )

    def hand_back() -> None:
        """A launch that is refused must not end the job that it found here."""
        if has_written or _signature(path) != signature:
            return
        if earlier:
            path.write_text(earlier)
        else:
            path.unlink()

    with ExitStack() as undo:
        path.write_text(signature)
        undo.callback(hand_back)
        checkpoints = _recover(folder)
        atomic.guards.append(check)
        undo.callback(atomic.guards.remove, check)
        yield checkpoints


def _signature(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""
