"""The step signal of torch optimizers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from scale_bema.sharding.adapter import Listener


def watch(
    optimizers: Sequence[torch.optim.Optimizer],
    listener: Listener,
    on_disconnect: ExitStack,
    prepare: Callable[[], None] = lambda: None,
) -> None:
    """Report each step of `optimizers`, which step in their order. `prepare` runs before it."""
    # Use step hooks, not a wrapper: LR schedulers and Accelerate replace `optimizer.step`.
    stepping = False

    @torch.compiler.disable
    def before(*_: Any) -> None:
        nonlocal stepping
        listener.refuse_in_swap("The optimizer's step")
        prepare()
        listener.before_step()
        stepping = True

    @torch.compiler.disable
    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        nonlocal stepping
        # The hooks run twice when a subclass's `step` calls its parent's.
        first, stepping = stepping, False
        # GradScaler calls a fused optimizer even after an overflow, and has it do nothing.
        if first and not getattr(optimizer, "found_inf", False):
            listener.after_step()

    for optimizer in optimizers:
        on_disconnect.callback(optimizer.register_step_pre_hook(before).remove)
    on_disconnect.callback(optimizers[-1].register_step_post_hook(after).remove)
