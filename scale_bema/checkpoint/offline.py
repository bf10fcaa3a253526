"""Exporting a model from a trainer checkpoint, in one process and a block at a time."""

import shutil
import warnings
from dataclasses import asdict
from pathlib import Path

from scale_bema.averaging.average import Weights, corrected_piece
from scale_bema.checkpoint import assembly, bema_state, steps, trainer_state
from scale_bema.checkpoint.export import MAX_FILE_BYTES, export
from scale_bema.checkpoint.model_format import ModelFormat
from scale_bema.checkpoint.store import Store
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import CheckpointError, InputError


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a checkpoint; the newest one if it is a run or its `checkpoints/`."""
    if (path / trainer_state.STATE).is_dir():
        return path
    if found := steps.complete(path) or steps.complete(path / "checkpoints"):
        return found[-1]
    raise InputError(f"{path} is not a checkpoint of the trainer, nor a run's folder with one.")


def export_checkpoint(
    checkpoint: Path, target: Path, weights: Weights = "bema", max_file_bytes: int = MAX_FILE_BYTES
) -> Weights:
    """Write what the trainer would have exported at that step. Returns which weights they are."""
    state = trainer_state.open_state(checkpoint)
    files = checkpoint / trainer_state.MODEL_FILES
    if not (files / "config.json").is_file():
        raise CheckpointError(f"{files / 'config.json'} is missing.")
    record = {"weights": "live", "step": trainer_state.run_record(state)["step"]}
    pieces = [
        state.whole("masters", key)._replace(dtype=DTYPES[code])
        for key, code in state.meta["dtypes"].items()
    ]
    written: Weights = "live"
    if weights != "live":
        average = _open_average(checkpoint, state)
        config, progress = bema_state.settings(average)
        if (alpha := progress.correction(config, weights)) is None:
            warnings.warn(progress.why_live(config), stacklevel=2)
        else:
            written = weights
            record |= {"weights": weights, "step": progress.step, "bema": asdict(config)}
            for index, live in enumerate(pieces):
                ema, theta0 = (average.whole(group, live.shard.key) for group in ("ema", "theta0"))
                pieces[index] = corrected_piece(live, ema, theta0, alpha)
    pieces = [*map(assembly.finite, pieces)]
    pieces += [state.whole("unaveraged", key) for key in state.tensors["unaveraged"]]

    def copy_files(folder: Path, _: object) -> None:
        shutil.copytree(files, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)

    export(target, pieces, ModelFormat(write_extras=copy_files), record, max_file_bytes)
    return written


def _open_average(checkpoint: Path, state: Store) -> Store:
    if trainer_state.run_record(state)["bema"] is None:
        raise InputError(f"{checkpoint} is from a run without --bema. It has only live weights.")
    return Store(checkpoint / trainer_state.AVERAGE, bema_state.KIND)
