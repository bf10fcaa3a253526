"""What a torch optimizer's state says about the run: dummy steps, resumes and evaluation modes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.optim import Optimizer

from scale_bema.callers import called_by
from scale_bema.sharding.shard import local_tensor

_UNCOUNTED_STEPS = 8
"""The step count assumed for an SGD that has momentum, since SGD does not count its steps.

For `was_restored`, it exceeds the number of writes that building and loading a weight take.
"""


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def autograd_counter() -> int:
    """A number that grows with each forward pass that records gradients."""
    return torch._C._autograd._get_sequence_nr()


def is_dummy_step(optimizer: Optimizer, counter_at_last_step: int) -> bool:
    """Whether the coming step only makes the optimizer allocate its state.

    Such a step has a rate of 0 and gradients of 0. A warm-up's first step has that rate too. It is
    recognised by the forward pass before it, since reading its gradients would wait for the device.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    # To read a rate that is a tensor on a GPU would wait for the device.
    if not all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates):
        return False
    if called_by("torch.distributed.checkpoint.state_dict", "_init_optim_state"):
        return True
    if getattr(optimizer, "state", None) or autograd_counter() != counter_at_last_step:
        return False
    gradients = [local_tensor(p.grad) for p in parameters(optimizer) if p.grad is not None]
    return bool(gradients) and not any(map(torch.any, gradients))


def has_trained(optimizer: Optimizer) -> bool:
    """Whether the optimizer has more state than a dummy step leaves."""
    return any(_step_count(state) > 1 for state in optimizer.state.values())


def was_restored(optimizer: Optimizer) -> bool:
    """Whether the optimizer's state came from a checkpoint.

    torch counts the writes to each tensor in `_version`. An optimizer that counts more steps than
    its weights have had writes did not make those steps in this process.
    """
    states = [
        state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict)
    ]
    written: list[Any] = [t for p in parameters(optimizer) for t in (p, local_tensor(p))]
    if any(group.get("fused") for group in optimizer.param_groups):
        # A fused kernel's writes to the weights are not counted, but those to `step` are.
        written = [state.get("step") for state in states]
    writes = max((t._version for t in written if isinstance(t, torch.Tensor)), default=0)
    return any(_step_count(state) > writes for state in states)


def _step_count(state: Any) -> float:
    if not isinstance(state, dict):
        return 0
    if "step" in state:
        return float(state["step"])
    momentum = state.get("momentum_buffer")
    return _UNCOUNTED_STEPS if momentum is not None and local_tensor(momentum).any() else 0


def is_schedule_free(optimizer: Any) -> bool:
    """Whether the optimizer moves the weights in its `eval()`, and back in its `train()`."""
    holders = (vars(optimizer), *optimizer.param_groups)
    return hasattr(optimizer, "eval") and any("train_mode" in holder for holder in holders)


@contextmanager
def deferring_mode_switches(optimizers: Sequence[Any]) -> Iterator[None]:
    """Surround a swap, and put off the `eval()` and `train()` calls inside it until its end.

    A schedule-free optimizer would otherwise shift the averaged weights instead of the live ones.
    """
    calls: list[Callable[[], None]] = []
    try:
        with ExitStack() as undo:
            for optimizer in filter(is_schedule_free, optimizers):
                for name in ("eval", "train"):
                    method = getattr(optimizer, name)
                    undo.enter_context(patch.object(optimizer, name, partial(calls.append, method)))
            yield
    finally:
        for call in calls:
            call()
