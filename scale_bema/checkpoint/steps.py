"""A run's checkpoints: one folder for each saved step, which exists only when it is complete."""

import re
import shutil
from pathlib import Path

from scale_bema.checkpoint import atomic

_NAME = re.compile(r"step-(\d+)")


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def complete(root: Path) -> list[Path]:
    """The checkpoints in `root`, oldest first."""
    named = [(_NAME.fullmatch(path.name), path) for path in root.glob("step-*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in named if match)]


def keep_newest(root: Path, count: int) -> None:
    for old in complete(root)[:-count]:
        atomic.remove(old)


def sweep(root: Path) -> None:
    """Delete what killed saves left behind. Only the job that holds the run's lock may call it."""
    for partial in root.glob(".step-*.partial"):
        shutil.rmtree(partial)
