"""The averages' state inside Megatron's checkpoints."""

import logging
import warnings
from pathlib import Path

from megatron.training import checkpointing, global_vars

from scale_bema.checkpoint import atomic, store
from scale_bema.errors import CheckpointError, UnsupportedError
from scale_bema.file_names import CALLBACK_STATE
from scale_bema.hook import BEMA
from scale_bema.parallel import ranks
from scale_bema.run_folder import average_state


def check_settings() -> None:
    if global_vars.get_run_config().checkpoint.non_persistent_ckpt_type is not None:
        raise UnsupportedError(
            "BEMA's state is not saved with non-persistent checkpoints, so a restart from one "
            "would lose the average. Leave non_persistent_ckpt_type unset."
        )


def find(iteration: int) -> Path | None:
    """The state in the checkpoint that Megatron resumed from. Warns if that one has none."""
    if not iteration:
        return None
    root = global_vars.get_run_config().checkpoint.load
    folder = _folder(root or "", iteration)
    if ranks.broadcast_object(root is not None and atomic.readable(folder).exists()):
        return folder
    warnings.warn(
        f"The checkpoint of iteration {iteration} has no BEMA state, so the average starts "
        f"at its weights.",
        stacklevel=2,
    )
    return None


def update_freq(folder: Path) -> int:
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {folder}"):
        averages, _ = average_state.settings(store.Store(folder, average_state.KIND))
    return averages.main.update_freq


def save(bema: BEMA, root: str, iteration: int) -> None:
    logging.getLogger("megatron.core.dist_checkpointing.serialization").addFilter(_is_not_overwrite)
    bema.save(_folder(root, iteration))


def _folder(root: str, iteration: int) -> Path:
    """Inside the checkpoint, so that Megatron deletes the two together."""
    return Path(
        checkpointing.get_checkpoint_name(root, iteration, return_base_dir=True), CALLBACK_STATE
    )


def _is_not_overwrite(record: logging.LogRecord) -> bool:
    """Megatron mistakes a folder that holds only BEMA's state for a failed save, and warns."""
    return not record.getMessage().startswith("Overwriting old incomplete")
