"""A run's checkpoints. Each saved step has a folder, which exists only when complete."""

import itertools
import re
import warnings
from pathlib import Path

from scale_bema.checkpoint import atomic
from scale_bema.errors import InputError
from scale_bema.file_names import CHECKPOINTS, DAMAGED, STEP_PREFIX, TRAINER_STATE

_NAME = re.compile(rf"{STEP_PREFIX}([0-9]+)")


def folder_for(root: Path, step: int) -> Path:
    return root / f"{STEP_PREFIX}{step:08d}"


def checkpoints(root: Path) -> dict[int, Path]:
    """The checkpoints in a run's `checkpoints/`, by step and oldest first."""
    matches = ((_NAME.fullmatch(folder.name), folder) for folder in root.glob(f"{STEP_PREFIX}*"))
    return dict(sorted((int(match[1]), folder) for match, folder in matches if match))


def tidy(root: Path, keep: int | None = None) -> None:
    """Delete what killed writes have left, and all but the `keep` newest checkpoints."""
    leftovers = [(atomic.discard, folder) for folder in root.glob(f".{STEP_PREFIX}*.partial")]
    old = [*checkpoints(root).values()][:-keep] if keep else []
    for delete, folder in (*leftovers, *((atomic.remove, folder) for folder in old)):
        try:
            delete(folder)
        except OSError as error:
            warnings.warn(
                f"{folder} is not needed, but could not be deleted: {error}", stacklevel=2
            )


def set_aside(checkpoint: Path) -> Path:
    """Move a damaged checkpoint to where no resume looks and nothing is deleted."""
    first = checkpoint.parent / DAMAGED / checkpoint.name
    first.parent.mkdir(exist_ok=True)
    names = itertools.chain([first], (first.with_suffix(f".{n}") for n in itertools.count(2)))
    return checkpoint.rename(next(name for name in names if not name.exists()))


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a checkpoint; the newest one if it is a run or its `checkpoints/`."""
    if (path / TRAINER_STATE).is_dir():
        return path
    if found := checkpoints(path) or checkpoints(path / CHECKPOINTS):
        return found[max(found)]
    raise InputError(f"{path} is not a checkpoint of the trainer, nor a run's folder with one.")
