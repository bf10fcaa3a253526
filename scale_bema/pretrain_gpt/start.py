"""Locks `--save` before Megatron writes anything there, with or without `--bema`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from megatron.training import global_vars, training

from scale_bema.integrations.megatron_lm.records import lock_save_folder

_WRITERS = ("_set_wandb_writer", "_set_tensorboard_writer")


def lock_at_start(held: ExitStack) -> None:
    """Have `pretrain` take the lock, which lasts until `held` is closed."""
    training.initialize_megatron = partial(_initialize, training.initialize_megatron, held)


def _initialize(initialize: Callable[..., Any], held: ExitStack, *args: Any, **kwargs: Any) -> Any:
    """Megatron opens its logs before the ranks connect, when they cannot yet hear of a refusal."""
    writers = {name: getattr(global_vars, name) for name in _WRITERS}
    vars(global_vars).update(dict.fromkeys(writers, lambda args: None))
    try:
        groups = initialize(*args, **kwargs)
    finally:
        vars(global_vars).update(writers)
    held.enter_context(lock_save_folder())
    flags = global_vars.get_args()
    # An evaluation logs only its flags, and these logs may be those of a run that is training.
    if not (flags.skip_train and "bema" in flags):
        for open_log in writers.values():
            open_log(flags)
    return groups
