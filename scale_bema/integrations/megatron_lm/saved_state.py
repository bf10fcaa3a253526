"""The averages' state inside Megatron's checkpoints."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.training import checkpointing, global_vars

from scale_bema.averaging.average_set import AverageSet
from scale_bema.checkpoint import atomic, live_weights
from scale_bema.errors import CheckpointError, UnsupportedError
from scale_bema.file_names import CALLBACK_STATE, LIVE_WEIGHTS
from scale_bema.hook import BEMA, saved_state
from scale_bema.integrations.megatron_lm import loop
from scale_bema.parallel import ranks


def check_settings() -> None:
    """Refuse the kinds of checkpoint that cannot carry the state."""
    settings = global_vars.get_run_config().checkpoint
    if "://" in str(settings.save):
        raise UnsupportedError(f"BEMA's state needs a mounted file system, not {settings.save}.")
    if settings.non_persistent_ckpt_type is not None:
        raise UnsupportedError(
            "BEMA's state is not saved with non-persistent checkpoints, so a restart from one "
            "would lose the average. Leave non_persistent_ckpt_type unset."
        )


def find(iteration: int) -> Path | None:
    """The state in the checkpoint that Megatron resumed from. Only training can do without one."""
    root = global_vars.get_run_config().checkpoint.load
    folder = _folder(root or "", iteration)
    if iteration and ranks.broadcast_object(root is not None and atomic.readable(folder).exists()):
        return folder
    if loop.skips_training():
        cause = f"there is no {folder}" if iteration else "Megatron resumed no run from --load"
        raise CheckpointError(
            f"--skip-train with BEMA evaluates the average in a run's checkpoint, and {cause}. To "
            f"evaluate only the loaded weights, leave out --bema."
        )
    if iteration:
        warnings.warn(
            f"The checkpoint of iteration {iteration} has no BEMA state, so the average starts "
            f"at its weights.",
            stacklevel=2,
        )
    return None


def averages(folder: Path) -> AverageSet:
    with _advice(folder):
        return saved_state.averages_in(folder)


def load(bema: BEMA, folder: Path) -> None:
    """Raises if the state is damaged, or does not belong to the weights that Megatron loaded.

    A save that is killed after the state is written leaves it behind. A run without the callback
    may later complete that checkpoint with other weights.
    """
    with _advice(folder):
        bema.load(folder)
        with ranks.raise_on_all_ranks():
            if not _matches_loaded_weights(bema, folder):
                raise CheckpointError(
                    f"{folder} was saved with other weights than its checkpoint now holds."
                )


def _matches_loaded_weights(bema: BEMA, folder: Path) -> bool:
    # A `torch_dist` checkpoint has our copy of the live weights only if its own are in FP8. Loaded
    # without its optimizer, it gives Megatron only those coarse ones.
    was_fp8 = _is_torch_dist() and folder.with_name(LIVE_WEIGHTS).is_dir()
    continuity = bema.listener.average.continuity
    continuity.compare_with_sample(roughly=was_fp8)
    return continuity.matches_sample


@contextmanager
def _advice(folder: Path) -> Iterator[None]:
    """Add to a `CheckpointError` how the user can go on."""
    try:
        yield
    except CheckpointError as error:
        if loop.skips_training():  # such a job must not move the run's files
            raise
        raise type(error)(
            f"{error} To start the average again at this checkpoint, move {folder} away. To go "
            f"back to an earlier checkpoint, pass --ckpt-step."
        ) from error


def save(bema: BEMA, root: str, iteration: int) -> None:
    """Write the state, and for `scale-bema export` the live weights where it needs a copy."""
    logging.getLogger("megatron.core.dist_checkpointing.serialization").addFilter(_is_not_overwrite)
    folder = _folder(root, iteration)
    bema.save(folder)
    # In the other formats, only the model's own code can put the ranks' files together. And FP8
    # weights are too coarse to stand in for the masters.
    if not _is_torch_dist() or global_vars.get_run_config().ddp.fp8_param_gather:
        live_weights.save(bema.adapter, folder.with_name(LIVE_WEIGHTS))


def _is_torch_dist() -> bool:
    return global_vars.get_run_config().checkpoint.ckpt_format == "torch_dist"


def _folder(root: str, iteration: int) -> Path:
    """Inside the checkpoint, so that Megatron deletes the two together."""
    return Path(
        checkpointing.get_checkpoint_name(root, iteration, return_base_dir=True), CALLBACK_STATE
    )


def _is_not_overwrite(record: logging.LogRecord) -> bool:
    """Megatron mistakes a folder that holds only BEMA's state for a failed save, and warns."""
    return not record.getMessage().startswith("Overwriting old incomplete")
