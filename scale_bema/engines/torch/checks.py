"""The set-ups that `attach` refuses, because their average would be silently wrong."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.dtensor import local

_SAMPLE = 16
"""Elements of each replicated parameter that the ranks compare."""


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UnsupportedError(f"{name} belongs to a lazy module: run one forward pass first.")
        if hasattr(parameter, "ds_id"):
            raise UnsupportedError(
                f"{name} is partitioned by DeepSpeed. Pass the engine that `deepspeed.initialize` "
                f"returned instead of the model."
            )


def check_trained(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Raise unless each parameter that takes gradients is a plain dense tensor among `tensors`."""
    stored = set(map(id, tensors.values()))
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if id(parameter) not in stored:
            raise UnsupportedError(
                f"{name} is trained, but the model's `state_dict` leaves it out or transforms it, "
                f"so its average could not be exported."
            )
        values = local(parameter)
        subclass = type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if subclass or values.layout is not torch.strided:
            raise UnsupportedError(
                f"{name} is a {type(values).__name__} with layout {values.layout}. Only plain "
                f"dense weights can be averaged: no quantised, float8 or sparse ones."
            )


def check_optimizer(optimizer: object, trained: Mapping[str, torch.Tensor]) -> None:
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise InputError(
            f"`optimizer=` takes a torch optimizer, not a {type(optimizer).__name__}. A wrapper "
            f"of one needs `step` and `param_groups`."
        )
    mine = set(map(id, trained.values()))
    if not any(id(p) in mine for group in optimizer.param_groups for p in group["params"]):
        raise InputError(
            f"This {type(optimizer).__name__} holds none of the model's trainable parameters. "
            f"With FSDP, build it after `fully_shard` or after wrapping; with Accelerate, attach "
            f"after `prepare`."
        )


def check_replicas_agree(trained: Mapping[str, torch.Tensor]) -> None:
    """Raise if a parameter that is not a DTensor differs between ranks. A collective."""
    if ranks.world_size() == 1:
        return
    mine = {key: (tuple(tensor.shape), _sample(tensor)) for key, tensor in trained.items()}
    first = ranks.broadcast_object(mine)
    with ranks.raise_on_all_ranks():
        if unshared := sorted(mine.keys() ^ first.keys()):
            raise UnsupportedError(
                f"Only one of ranks 0 and {ranks.rank()} trains {unshared[0]}. Pipeline "
                f"parallelism is supported under DeepSpeed and Megatron-Core only."
            )
        if different := [key for key in mine if mine[key] != first[key]]:
            raise UnsupportedError(
                f"{different[0]} differs between ranks 0 and {ranks.rank()}, and is not a DTensor "
                f"that says how it is split. Attach after wrapping the model in DDP or FSDP2."
            )


def _sample(tensor: torch.Tensor) -> str:
    if isinstance(tensor, DTensor) or tensor.is_meta:
        return ""
    stride = 1 + tensor.numel() // _SAMPLE
    return repr(tensor.detach().flatten()[::stride].tolist())  # as text, NaN equals NaN
