"""The set-ups that `attach` refuses, because their average would be silently wrong."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.sharding.dtensor import local


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UnsupportedError(f"{name} belongs to a lazy module: run one forward pass first.")
        if hasattr(parameter, "ds_id"):
            raise UnsupportedError(
                f"{name} is partitioned by DeepSpeed. Pass the engine that `deepspeed.initialize` "
                f"returned instead of the model."
            )


def check_trained(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], named: Collection[str]
) -> None:
    """Raise unless each parameter that is trained or `named` is a plain one among `tensors`."""
    stored = set(map(id, tensors.values()))
    also = {id(tensors[name]) for name in named if name in tensors}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and id(parameter) not in also:
            continue
        if id(parameter) not in stored:
            raise UnsupportedError(
                f"{name} is trained, but the model's `state_dict` leaves it out or transforms it, "
                f"so its average could not be exported."
            )
        if not is_plain(values := local(parameter)):
            raise UnsupportedError(
                f"{name} is a {type(values).__name__} with layout {values.layout}. Only plain "
                f"dense weights can be averaged: no quantised, float8 or sparse ones."
            )


def is_plain(tensor: torch.Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not subclass and tensor.layout is torch.strided


def check_optimizers(optimizers: Sequence[Any], parameters: Iterable[torch.Tensor]) -> None:
    """An optimizer may hold only frozen `parameters`, as in a frozen stage or before unfreezing."""
    mine = set(parameters)
    trained = {parameter for parameter in mine if parameter.requires_grad}
    held = [_held_by(optimizer) for optimizer in optimizers]
    misses_trained = bool(trained) and all(map(trained.isdisjoint, held))
    for optimizer, its_own in zip(optimizers, held, strict=True):
        if misses_trained or (its_own and mine.isdisjoint(its_own)):
            raise InputError(
                f"This {type(optimizer).__name__} holds none of the model's trainable parameters. "
                f"With FSDP, build it after `fully_shard` or after wrapping; with Accelerate, "
                f"attach after `prepare`."
            )


def _held_by(optimizer: Any) -> list[torch.Tensor]:
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise InputError(
            f"`optimizer=` takes a torch optimizer, not a {type(optimizer).__name__}. A wrapper "
            f"of one needs `step` and `param_groups`."
        )
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
