"""The names that a module's tensors have in files, whatever wraps its layers."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


def plain_name(name: str) -> str:
    """`name` without the levels that torch.compile and activation checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers themselves. A tied one is there under each name."""
    return {
        plain_name(name): value
        for name, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor)
    }


def first_names(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """`tensors` with each tied one under its first name only."""
    names: dict[int, str] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), name)
    return {name: tensors[name] for name in names.values()}


def unwrap(model: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The model itself, and the DDP around it if there is one."""
    ddp = None
    while True:
        if isinstance(model, DistributedDataParallel):
            ddp = model
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (compiled := model._modules.get("_orig_mod")) is not None:
            model = compiled
        else:
            return model, ddp
