"""Claiming a run's folder: one job at a time, which overwrites nothing of another run.

Rank 0 holds the lock, and is the only rank that deletes or renames anything in the folder.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scale_bema import file_names
from scale_bema.checkpoint import atomic, steps
from scale_bema.errors import InputError
from scale_bema.file_names import CHECKPOINTS, CONFIG, DAMAGED, MODELS
from scale_bema.files import atomic_write
from scale_bema.parallel import lock, ranks

CONFIG_HEADER = "# The resolved settings of a scale_bema run. Format version 2.\n"
"""Starts a run's config file, and marks the folder as one that the trainer may write to."""


def locked(folder: Path) -> ExitStack:
    """Lock `folder` for this job until the result is closed. Every rank calls it."""
    held = ExitStack()
    with ranks.raise_on_all_ranks(InputError, f"Opening {folder}"):
        if ranks.rank() == 0:
            held.enter_context(lock.Lock(folder / file_names.LOCK))
    return held


@contextmanager
def claimed(folder: Path) -> Iterator[list[Path]]:
    """Hold the trainer's `folder`, and yield its checkpoints, newest first. Every rank calls it."""
    with locked(folder):
        found = []
        with ranks.raise_on_all_ranks(InputError, f"Opening {folder}"):
            if ranks.rank() == 0:
                _refuse_foreign_files(folder)
                found = _recover(folder)
        # Fail now, and not hours later at the first checkpoint.
        atomic.check_shared(folder)
        atomic.check_renames(folder / CHECKPOINTS)
        yield ranks.broadcast_object(found)


def write_text(path: Path, text: str) -> None:
    """Rank 0 replaces the file in one step. Every rank calls it."""
    with ranks.raise_on_all_ranks(InputError, f"Writing {path}"):
        if ranks.rank() == 0:
            lock.check_folders_of(path)
            with atomic_write(path) as partial:
                partial.write_text(text, encoding="utf-8")


def tidy(root: Path, keep: int | None = None) -> None:
    """Delete what killed writes have left, and all but the `keep` newest checkpoints."""
    for target in atomic.unfinished(root):
        if steps.step_of(target) is not None:
            atomic.recover(target)
    for folder in [*steps.checkpoints(root).values()][:-keep] if keep else []:
        atomic.remove(folder)


def set_aside(checkpoint: Path) -> Path:
    """Move a damaged checkpoint to where no resume looks and nothing is deleted."""
    first = checkpoint.parent / DAMAGED / checkpoint.name
    first.parent.mkdir(exist_ok=True)
    names = itertools.chain([first], (first.with_suffix(f".{n}") for n in itertools.count(2)))
    return checkpoint.rename(next(name for name in names if not name.exists()))


def _refuse_foreign_files(folder: Path) -> None:
    """Raise if `folder` has a file that the trainer would overwrite and did not write."""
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
    tidy(folder / CHECKPOINTS)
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
