"""FSDP2's gathered weights and pending gradients. Only this file uses its private names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

Slot = tuple[Any, str, object]
"""An object, the name of an attribute, and that attribute's value when there is no gradient."""


def reshard(model: nn.Module) -> None:
    """Drop every gathered copy of the weights, so that the next pass gathers the shards anew.

    The root keeps its copy after a pass without gradients, and a prefetch may be under way.
    """
    modules = _modules(model)
    for module in modules:
        # `reshard` skips a module whose forward pass an error has cut short. The root comes first
        # here, and resets all the others.
        can_reset = hasattr(module, "reset_iter_state")
        if can_reset and module._get_fsdp_state()._state_ctx.iter_forward_root is not None:
            module.reset_iter_state()
        for group in _groups(module):
            group.wait_for_unshard()  # `reshard` would leave a prefetch for the next pass to use
            if not can_reset:
                group._to_sharded()
        module.reshard()
        # With an event set, the next all-gather would wait only for it, not for the swap's write.
        module.set_post_optim_event(None)
    # Under CPU offload, a pass may still be copying the shards that the host is about to write.
    shards = (p for module in modules for p in module.parameters() if isinstance(p, DTensor))
    if any(shard.device_mesh.device_type != "cpu" for shard in shards):
        torch.accelerator.synchronize()


def gradient_slots(model: nn.Module) -> Iterator[Slot]:
    """Every attribute that holds or describes a gradient, even one not yet reduced across ranks."""
    for group in (group for module in _modules(model) for group in _groups(module)):
        yield group, "_partial_reduce_output", None
        yield from _if_stored(group, _partial_reduce_output_layout={}, _post_backward_pending=False)
        for parameter in group.fsdp_params:
            yield from _if_stored(parameter, unsharded_accumulated_grad=None)
            # The shard and the gathered copy, of which the module shows only one at a time.
            for value in vars(parameter).values():
                if isinstance(value, nn.Parameter):
                    yield value, "grad", None


def _if_stored(owner: object, **blanks: object) -> list[Slot]:
    """The slots that `owner` has, for attributes that exist only in some releases of torch."""
    return [(owner, name, blank) for name, blank in blanks.items() if name in vars(owner)]


def _modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # older releases have one
