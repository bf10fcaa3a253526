"""`--keep-pretrained-iteration`: going on from weights without an optimizer, where their run was.

Megatron's `--no-load-optim` would start the schedule again, and would drop the optimizer at every
requeue. Its `--override-ckpt-iteration` would go back to the same iteration at every requeue.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.training import checkpointing, global_vars, training

from scale_bema.errors import InputError


def keep_pretrained_iteration(args: Namespace) -> None:
    if not args.pretrained_checkpoint or args.finetune:
        raise InputError(
            "--keep-pretrained-iteration needs --pretrained-checkpoint, and no --finetune."
        )
    training.load_checkpoint = partial(_load, training.load_checkpoint)


def _load(load: Callable, model: Any, optimizer: Any, scheduler: Any, **kwargs: Any) -> Any:
    settings = global_vars.get_run_config().checkpoint
    root, is_pretrained = checkpointing.resolve_checkpoint_load_dir(settings)
    if not is_pretrained:  # a requeue, for which --load has a checkpoint
        return load(model, optimizer, scheduler, **kwargs)
    # In other formats, Megatron exits if the checkpoint has no random state.
    load_rng = settings.load_rng and settings.ckpt_format == "torch_dist"
    kwargs |= {"load_dir": root, "load_optim": False, "load_rng": load_rng}
    loaded = load(model, optimizer, scheduler, **kwargs)
    # A finished run has also counted its validation after training, for which this run's data has
    # no room. Megatron works out a count of 0 again from the iteration.
    state = global_vars.get_train_state()
    state.consumed_valid_samples = 0
    training.backfill_consumed_samples_from_iteration()
    if scheduler is not None:
        scheduler.step(increment=state.consumed_train_samples)
    return loaded
