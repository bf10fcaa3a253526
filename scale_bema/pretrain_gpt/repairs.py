"""Flags that Megatron 0.21 accepts and then fails on, with or without a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core import num_microbatches_calculator as microbatches
from megatron.training import global_vars, training
from megatron.training.config import container
from megatron.training.datasets.utils import get_training_data_sequence_length


def apply() -> None:
    container.update_train_iters = partial(_count_iterations, container.update_train_iters)
    training.evaluate_and_print_results = partial(_validate, training.evaluate_and_print_results)


def _count_iterations(count: Callable[[Any], None], train: Any) -> None:
    """`--train-samples` under a batch-size schedule asks a calculator that does not exist yet."""
    if train.train_iters or train.step_batch_size_schedule is None:
        return count(train)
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
        settings.eval_iters = [settings.eval_iters]
    return validate(*args, **kwargs)
