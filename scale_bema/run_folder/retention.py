"""Removing a run's checkpoints that are old, half written or damaged."""

import itertools
import warnings
from pathlib import Path

from scale_bema.checkpoint import atomic
from scale_bema.file_names import DAMAGED, STEP_PREFIX
from scale_bema.run_folder.steps import checkpoints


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
