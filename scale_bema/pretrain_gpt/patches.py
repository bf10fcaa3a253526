"""Changes to Megatron 0.21's `pretrain` that its callbacks cannot make, with or without a GPU."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from megatron.core import num_microbatches_calculator as microbatches
from megatron.core.optimizer import DistributedOptimizer
from megatron.training import checkpointing, global_vars, training
from megatron.training.config import container
from megatron.training.datasets.utils import get_training_data_sequence_length

from scale_bema.errors import InputError
from scale_bema.integrations.megatron_lm.records import lock_save_folder
from scale_bema.parallel import ranks

_LOG_OPENERS = ("_set_wandb_writer", "_set_tensorboard_writer")


def lock_at_start(held: ExitStack) -> None:
    """Have `pretrain` lock `--save` before it writes there. The lock lasts until `held` closes."""
    training.initialize_megatron = partial(_initialize_and_lock, training.initialize_megatron, held)


def _initialize_and_lock(
    initialize: Callable[..., Any], held: ExitStack, *args: Any, **kwargs: Any
) -> Any:
    """Connect the ranks, then take the lock, and only then open the logs.

    Megatron would open its logs before the ranks connect, so before they know the lock is theirs.
    """
    writers = {name: getattr(global_vars, name) for name in _LOG_OPENERS}
    vars(global_vars).update(dict.fromkeys(writers, lambda args: None))
    try:
        groups = initialize(*args, **kwargs)
    finally:
        vars(global_vars).update(writers)
    held.enter_context(lock_save_folder())
    flags = global_vars.get_args()
    # An evaluation-only job would log just its flags, into the logs of a run that may be training.
    if not (flags.skip_train and "bema" in flags):
        for open_log in writers.values():
            open_log(flags)
    return groups


def keep_pretrained_iteration(args: Namespace) -> None:
    """Load pretrained weights without their optimizer state, but keep their iteration.

    Megatron's `--no-load-optim` would start the schedule again, and would drop the optimizer at
    every requeue. Its `--override-ckpt-iteration` would go back to one iteration at every requeue.
    """
    if not args.pretrained_checkpoint or args.finetune:
        raise InputError(
            "--keep-pretrained-iteration needs --pretrained-checkpoint, and no --finetune."
        )
    training.load_checkpoint = partial(_load_pretrained, training.load_checkpoint)


def _load_pretrained(
    load: Callable, model: Any, optimizer: Any, scheduler: Any, **kwargs: Any
) -> Any:
    settings = global_vars.get_run_config().checkpoint
    root, is_pretrained = checkpointing.resolve_checkpoint_load_dir(settings)
    if not is_pretrained:  # a requeue, for which --load has a checkpoint
        return load(model, optimizer, scheduler, **kwargs)
    # In other formats, Megatron exits if the checkpoint has no random state.
    load_rng = settings.load_rng and settings.ckpt_format == "torch_dist"
    kwargs |= {"load_dir": root, "load_optim": False, "load_rng": load_rng}
    loaded = load(model, optimizer, scheduler, **kwargs)
    # A finished run's count includes its final validation, for which this run's data has no room.
    # Once the count is 0, Megatron recomputes it from the iteration.
    state = global_vars.get_train_state()
    state.consumed_valid_samples = 0
    training.backfill_consumed_samples_from_iteration()
    if scheduler is not None:
        scheduler.step(increment=state.consumed_train_samples)
    return loaded


def repair_flags() -> None:
    """Fix the flags that Megatron accepts and then fails on."""
    container.update_train_iters = partial(_count_iterations, container.update_train_iters)
    training.evaluate_and_print_results = partial(_evaluate, training.evaluate_and_print_results)
    _allow_no_validation_set()
    _allow_resuming_remainders()


def _count_iterations(count: Callable[[Any], None], train: Any) -> None:
    """`--train-samples` with a batch-size schedule needs a micro-batch calculator this early."""
    if train.train_iters or train.step_batch_size_schedule is None:
        count(train)
        return
    run = global_vars.get_run_config()
    microbatches.init_num_microbatches_calculator(
        rank=-1,  # rank 0 would log the schedule twice
        micro_batch_size=train.micro_batch_size,
        data_parallel_size=run.get_batch_parallel_size(),
        decrease_batch_size_if_needed=train.decrease_batch_size_if_needed,
        step_batch_size_schedule=train.step_batch_size_schedule,
        seq_length=get_training_data_sequence_length(run),
    )
    count(train)
    microbatches.destroy_num_microbatches_calculator()


def _evaluate(validate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under `--full-validation` of one set, Megatron expects a list of lengths, and unpacks it."""
    settings = global_vars.get_run_config().validation
    if settings.full_validation and not settings.multiple_validation_sets:
        # The test takes --eval-iters, which Megatron has overwritten with the validation's length.
        source = global_vars.get_args() if kwargs.get("is_test") else settings
        settings.eval_iters = [source.eval_iters]
    return validate(*args, **kwargs)


def _allow_no_validation_set() -> None:
    """Under `--split 100,0,0`, Megatron skips the test, but fails at the first validation."""
    build, found = training.build_train_valid_test_data_loaders, False

    def build_loaders(*args: Any, **kwargs: Any) -> Any:
        nonlocal found  # each chunk of a virtual pipeline calls it, and only some have data
        _, validation, _ = loaders = build(*args, **kwargs)
        found |= ranks.broadcast_object(any(each is not None for each in validation or []))
        state = global_vars.get_train_state()
        if state.do_valid and not found:
            state.do_valid = False
            training.print_rank_0("The data has no validation split, so nothing is validated.")
        return loaders

    training.build_train_valid_test_data_loaders = build_loaders


def _allow_resuming_remainders() -> None:
    """A fully reshardable checkpoint has the precision-aware Adam's int16 remainders in fp32.

    Megatron loads them as fp32, but Transformer Engine asserts that they are int16.
    """
    restore = DistributedOptimizer._set_main_param_and_optimizer_states

    def restore_as_int16(self: Any, parameter: torch.Tensor, tensors: dict[str, Any]) -> None:
        has_remainders = getattr(self.optimizer, "store_param_remainders", False)
        if has_remainders and parameter.dtype is torch.bfloat16:
            remainders = tensors["param"].to(torch.int16)
            # Another optimizer's fp32 masters are not whole numbers, and must not be converted.
            if (remainders == tensors["param"]).all():
                tensors = tensors | {"param": remainders}
        restore(self, parameter, tensors)

    DistributedOptimizer._set_main_param_and_optimizer_states = restore_as_int16
