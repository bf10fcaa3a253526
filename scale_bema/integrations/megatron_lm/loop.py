"""Megatron's training loop where its events do not reach."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.training import global_vars, training


def intercept(name: str, wrapper: Callable[..., Any]) -> None:
    """Have the loop call `wrapper(function, *args, **kwargs)` in place of one of its functions."""
    current = getattr(training, name)
    # An earlier run in this process, as after an in-process restart, left its wrapper behind.
    function = getattr(current, "without_bema", current)
    wrapped: Any = functools.wraps(function)(functools.partial(wrapper, function))
    wrapped.without_bema = function
    setattr(training, name, wrapped)


def train_counters(context: Any) -> Any:
    """Megatron 0.21 keeps its counters in `train_state`, and 0.20 in its global args."""
    return getattr(context, "train_state", None) or global_vars.get_args()


def uses_fsdp() -> bool:
    return global_vars.get_run_config().checkpoint.ckpt_format == "fsdp_dtensor"


def skips_training() -> bool:
    return global_vars.get_run_config().validation.skip_train


def running_iteration(context: Any) -> int:
    """The number, from 1, of the iteration whose step has just ended."""
    state = getattr(context, "train_state", None)
    return 1 + (state.iteration if state else global_vars.get_args().curr_iteration)
