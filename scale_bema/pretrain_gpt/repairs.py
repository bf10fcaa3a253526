"""Flags that Megatron 0.21 accepts and then fails on, with or without a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import num_microbatches_calculator as microbatches
from megatron.core.optimizer import DistributedOptimizer
from megatron.training import global_vars, training
from megatron.training.config import container
from megatron.training.datasets.utils import get_training_data_sequence_length

from scale_bema.parallel import ranks


def apply() -> None:
    container.update_train_iters = partial(_count_iterations, container.update_train_iters)
    training.evaluate_and_print_results = partial(_validate, training.evaluate_and_print_results)
    _allow_no_validation_set()
    _allow_resuming_remainders()


def _count_iterations(count: Callable[[Any], None], train: Any) -> None:
    """`--train-samples` under a batch-size schedule asks a calculator that does not exist yet."""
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


def _validate(validate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`--full-validation` of one set needs its length in a list, and takes it out again itself."""
    settings = global_vars.get_run_config().validation
    if settings.full_validation and not settings.multiple_validation_sets:
        # The test set has --eval-iters batches, where Megatron has put the validation set's length.
        source = global_vars.get_args() if kwargs.get("is_test") else settings
        settings.eval_iters = [source.eval_iters]
    return validate(*args, **kwargs)


def _allow_no_validation_set() -> None:
    """Under `--split 100,0,0` it skips the test, and fails at the first validation."""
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

    Megatron hands them back like that, and Transformer Engine asserts that they are int16.
    """
    restore = DistributedOptimizer._set_main_param_and_optimizer_states

    def restore_as_int16(self: Any, parameter: torch.Tensor, tensors: dict[str, Any]) -> None:
        has_remainders = getattr(self.optimizer, "store_param_remainders", False)
        if has_remainders and parameter.dtype is torch.bfloat16:
            remainders = tensors["param"].to(torch.int16)
            # Another optimizer's masters are no whole numbers, and must not pass for remainders.
            if (remainders == tensors["param"]).all():
                tensors = tensors | {"param": remainders}
        restore(self, parameter, tensors)

    DistributedOptimizer._set_main_param_and_optimizer_states = restore_as_int16
