"""Choosing the adapter for what `attach` was given, without importing any other engine."""

from importlib import import_module
from typing import Any

from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.sharding.adapter import Adapter, ReferenceAdapter


def adapter_for(model: Any, optimizer: Any, **options: Any) -> Adapter:
    optimizer = _without_accelerate(optimizer)
    chunks = model if isinstance(model, list | tuple) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise InputError(
            f"attach takes a DeepSpeed engine, Megatron model chunks or a torch module, "
            f"not a {type(model).__name__}."
        )
    if _inherits(model, "deepspeed.runtime.engine"):
        engine = "deepspeed"
    elif optimizer is None:
        raise InputError(
            "attach needs `optimizer=` to see the steps of this model. Under DeepSpeed, pass the "
            "engine that `deepspeed.initialize` returned instead of the model."
        )
    elif _inherits(optimizer, "megatron.") or _inherits(chunks[0], "megatron."):
        engine = "megatron"
    else:
        engine = "torch"
    module = import_module(f"scale_bema.engines.{engine}.adapter")
    return module.build_adapter(model, optimizer, **options)


def reference_adapter_for(model: Any) -> ReferenceAdapter:
    """A reference model, as the engine that it runs under lets it be written."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The reference model is a DeepSpeed engine or a torch module, "
            f"not a {type(model).__name__}."
        )
    if _inherits(model, "megatron."):
        raise UnsupportedError("A Megatron-Core model cannot be the reference model.")
    engine = "deepspeed" if _inherits(model, "deepspeed.runtime.engine") else "torch"
    return import_module(f"scale_bema.engines.{engine}.reference").Reference(model)


def _without_accelerate(optimizer: Any) -> Any:
    """Accelerate's wrapper is also called on the steps that it skips while accumulating."""
    if isinstance(optimizer, list | tuple):
        return [_without_accelerate(each) for each in optimizer]
    while _inherits(optimizer, "accelerate.optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _inherits(value: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)
