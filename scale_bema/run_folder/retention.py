"""Removing a run's checkpoints that are old, half written or damaged."""

import itertools
from pathlib import Path

from scale_bema.checkpoint import atomic
from scale_bema.file_names import DAMAGED
from scale_bema.run_folder.steps import checkpoints, step_of


def tidy(root: Path, keep: int | None = None) -> None:
    """Delete what killed writes have left, and all but the `keep` newest checkpoints."""
    for target in atomic.unfinished(root):
        if step_of(target) is not None:
            atomic.recover(target)
    for folder in [*checkpoints(root).values()][:-keep] if keep else []:
        atomic.remove(folder)


def set_aside(checkpoint: Path) -> Path:
    """Move a damaged checkpoint to where no resume looks and nothing is deleted."""
    first = checkpoint.parent / DAMAGED / checkpoint.name
    first.parent.mkdir(exist_ok=True)
    names = itertools.chain([first], (first.with_suffix(f".{n}") for n in itertools.count(2)))
    return checkpoint.rename(next(name for name in names if not name.exists()))
