"""Keeping what earlier launches left in a folder from passing for this one's. No weights go."""

import itertools
import json
import warnings
from pathlib import Path
from typing import Any

from scale_bema.errors import CheckpointError
from scale_bema.export.record import read_record
from scale_bema.export.writer import foreign_entry
from scale_bema.file_names import EARLIER_MODELS, EXPORT_RECORD, TUNED_MODEL, TUNING
from scale_bema.files import atomic_write
from scale_bema.parallel import ranks


def set_aside(target: Path, run: str | None, resumed_at: int | None = None) -> None:
    """Rename `target` to `NAME.old1`, unless `run` may replace it. Every rank calls it.

    A run replaces only its own export. One that is not of the step that it `resumed_at` is of
    another branch of the run, unless an earlier launch has gone on from it.
    """
    with ranks.raise_on_all_ranks(CheckpointError, f"Setting {target} aside"):
        if ranks.rank() != 0:
            return
        record = read_record(target)
        earlier = _of_earlier_releases(target.parent)
        # Users may give their own exports these names, so the run must show its age.
        if (record and "verdict" not in record) or target.parent / TUNING in earlier:
            for path in earlier:
                if path != target:
                    _rename(path, "is of an earlier release")
        if record and not _is_own(record, run, resumed_at):
            _rename(target, "held the weights of another run")
        # A Megatron checkpoint has subfolders, which its record lists as `entries`.
        elif target.is_file() or (
            target.is_dir() and "entries" not in record and foreign_entry(target)
        ):
            _rename(target, "held files that scale_bema did not write")


def withdraw_verdict(target: Path) -> None:
    """Mark an export as no longer its run's result, since that goes on. Every rank calls it."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"):
        if ranks.rank() == 0 and (record := read_record(target)).get("verdict"):
            with atomic_write(target / EXPORT_RECORD) as partial:
                partial.write_text(json.dumps(record | {"verdict": None}, indent=2))


def _is_own(record: dict[str, Any], run: str | None, resumed_at: int | None) -> bool:
    if record.get("run") != run:
        return False
    if resumed_at is None or resumed_at == record["step"]:
        return True
    return not record.get("verdict") and record["step"] < resumed_at


def _of_earlier_releases(folder: Path) -> list[Path]:
    """What those told users to ship. An export with `checkpoints` is from `scale-bema average`."""
    records = {folder / name: read_record(folder / name) for name in EARLIER_MODELS}
    paths = [path for path, record in records.items() if record and "checkpoints" not in record]
    if folder / TUNED_MODEL in paths and (folder / TUNING).exists():
        paths.append(folder / TUNING)
    return paths


def _rename(path: Path, why: str) -> None:
    names = (path.with_name(f"{path.name}.old{number}") for number in itertools.count(1))
    aside = path.rename(next(name for name in names if not name.exists()))
    warnings.warn(f"{path} {why}, and is now {aside}.", stacklevel=3)
