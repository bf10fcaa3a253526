"""A run's checkpoints. Each saved step has a folder, which exists only when complete."""

import re
from pathlib import Path

from scale_bema.errors import InputError
from scale_bema.file_names import CHECKPOINTS, STEP_PREFIX, TRAINER_STATE

_NAME = re.compile(rf"{STEP_PREFIX}([0-9]+)")


def folder_for(root: Path, step: int) -> Path:
    return root / f"{STEP_PREFIX}{step:08d}"


def step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def checkpoints(root: Path) -> dict[int, Path]:
    """The checkpoints in a run's `checkpoints/`, by step and oldest first."""
    found = ((step_of(folder), folder) for folder in root.glob(f"{STEP_PREFIX}*"))
    return dict(sorted((step, folder) for step, folder in found if step is not None))


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a checkpoint; the newest one if it is a run or its `checkpoints/`."""
    if (path / TRAINER_STATE).is_dir():
        return path
    if found := checkpoints(path) or checkpoints(path / CHECKPOINTS):
        return found[max(found)]
    raise InputError(f"{path} is not a checkpoint of the trainer, nor a run's folder with one.")
