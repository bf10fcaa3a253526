"""Averaged weights as a Megatron checkpoint of the model alone, for `--pretrained-checkpoint`."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.core.utils import unwrap_model
from megatron.training import checkpointing, global_vars, training

from scale_bema.averaging.choice import Choice
from scale_bema.checkpoint import atomic
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.json_files import settings_in
from scale_bema.export.record import ExportRecord
from scale_bema.file_names import EXPORT_RECORD
from scale_bema.hook import BEMA
from scale_bema.parallel import ranks

FOLDER = "megatron"
"""Under `--save`, it holds the run's `bema/` as a checkpoint, by the same name."""


def save_model_checkpoint(bema: BEMA, context: Any, target: Path, weights: str | Choice = "bema") -> None:
    """Replace `target` with a checkpoint root that has its own tracker. All ranks call it.

    Args:
        bema: The hook, outside any swap.
        context: Megatron's `CallbackContext` between two steps, as in `on_train_end`. In
            `on_train_step_end`, its iteration is still that of the step before.
        target: A new folder, or one that this function wrote.
        weights: As for `BEMA.swapped`.
    """
    check_checkpoint_target(target)
    record = ExportRecord.of(bema.averages, Choice.of(weights), bema.progress).as_json()
    # With an overlapped gather the model is a step behind, and a swap to "live" writes nothing.
    if training.should_disable_forward_pre_hook(global_vars.get_args(), context.optimizer):
        training.force_param_sync(context.model, optimizer=context.optimizer)
    with atomic.staged(target) as staging:
        with bema.swapped(weights), _model_only_and_synchronous():
            checkpointing.save_checkpoint(
                context.train_state.iteration,
                [_unguarded(model) for model in unwrap_model(context.model)],
                optimizer=None,
                opt_param_scheduler=None,
                num_floating_point_operations_so_far=(
                    context.train_state.num_floating_point_operations_so_far
                ),
                preprocess_common_state_dict_fn=training.preprocess_common_state_dict,
                save=str(staging),
            )
        with ranks.raise_on_all_ranks(CheckpointError, f"Writing {target}"):
            if ranks.rank() == 0:
                record["entries"] = sorted(entry.name for entry in staging.iterdir())
                (staging / EXPORT_RECORD).write_text(json.dumps(record, indent=2))


def check_checkpoint_target(target: Path) -> None:
    """Raise on all ranks if `save` would lose anything, as when a later run saved to `target`."""
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {target}"):
        if ranks.rank() or not target.exists():
            return
        ours = settings_in(target / EXPORT_RECORD).get("entries")
        for entry in sorted(target.iterdir()):
            if not ours or entry.name not in (*ours, EXPORT_RECORD):
                raise InputError(
                    f"{target} is where the averaged weights go as a Megatron checkpoint, and it "
                    f"holds {entry.name}, which is not part of one. Move that elsewhere."
                )


@contextmanager
def _model_only_and_synchronous() -> Iterator[None]:
    """`save_checkpoint` reads these from the run's config, and records them in the checkpoint."""
    config = global_vars.get_run_config()
    settings = config.checkpoint
    config.checkpoint = replace(
        settings,
        save_optim=False,
        save_rng=False,
        async_save=False,  # which would read the weights after the swap has ended
        ckpt_pg_tensors_cache_path=None,  # a plan of the run's own saves, with the optimizer
        ckpt_pg_tensors_cache_create=False,
    )
    try:
        yield
    finally:
        config.checkpoint = settings


def _unguarded(model: Any) -> Any:
    """A view of `model` without the hook's refusal to be saved inside a swap."""
    view = copy.copy(model)
    for name in ("sharded_state_dict", "state_dict_for_save_checkpoint"):
        vars(view).pop(name, None)
    return view
