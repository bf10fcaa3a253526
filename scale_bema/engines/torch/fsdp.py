"""FSDP2's gathered weights and pending gradients. Only this file uses its private names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

Slot = tuple[Any, str]
"""An object and the name of its attribute."""


def reshard(model: nn.Module) -> None:
    """Drop every gathered copy of the weights, so that the next pass gathers the shards anew.

    The root keeps its copy after a pass without gradients, and a prefetch may be under way.
    """
    for state in _states(model):
        aborted = state._is_root and state._state_ctx.iter_forward_root is not None
        if aborted and hasattr(state, "_reset_iter_state"):
            state._reset_iter_state()
        # With this event set, the next all-gather would wait only for it, not for the swap's write.
        state._state_ctx.post_optim_event = None
    groups = list(_groups(model))
    for group in groups:
        group.wait_for_unshard()
        group._to_sharded()
    # Under CPU offload, a pass may still be copying the shards that the host is about to write.
    for device in {group.device for group in groups if group.device.type != "cpu"}:
        torch.accelerator.synchronize(device)


def gradient_slots(model: nn.Module) -> Iterator[Slot]:
    """Every attribute that can hold a gradient, including one not yet reduced across ranks."""
    for group in _groups(model):
        yield group, "_partial_reduce_output"
        for parameter in group.fsdp_params:
            yield parameter.sharded_param, "grad"
            yield parameter, "unsharded_accumulated_grad"
            if (gathered := getattr(parameter, "_unsharded_param", None)) is not None:
                yield gathered, "grad"


def _states(model: nn.Module) -> list[Any]:
    modules = (module for module in model.modules() if isinstance(module, FSDPModule))
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))


def _groups(model: nn.Module) -> Iterator[Any]:
    for state in _states(model):
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group is not None:  # older releases have one group at most
            yield state._fsdp_param_group
