"""Choosing the adapter for what `attach` was given, without importing any other engine."""

from importlib import import_module
from typing import Any

from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter, ReferenceAdapter


def adapter_for(model: Any, optimizer: Any, **options: Any) -> Adapter:
    """The adapter of the engine that trains `model`, which may be an adapter already."""
    if isinstance(model, Adapter):
        return model
    optimizer = _unwrap_accelerate(optimizer)
    chunks = model if isinstance(model, list | tuple) else [model]
    modules = [chunk for chunk in chunks if isinstance(chunk, nn.Module)]
    ranks.use_device_of(weight for module in modules for weight in module.parameters())
    is_deepspeed = _has_base_in(model, "deepspeed.runtime.engine")
    with ranks.raise_on_all_ranks():  # each rank of a pipeline passes other arguments
        if not chunks or len(modules) < len(chunks):
            wrong = next((each for each in chunks if not isinstance(each, nn.Module)), model)
            raise InputError(
                f"attach takes a DeepSpeed engine, Megatron model chunks, or a torch module or a "
                f"list of them, not a {type(wrong).__name__}."
            )
        if optimizer is None and not is_deepspeed:
            raise InputError(
                "attach needs `optimizer=` to see the steps of this model, even in a frozen "
                "pipeline stage. Under DeepSpeed, pass the engine that `deepspeed.initialize` "
                "returned instead of the model."
            )
    if is_deepspeed:
        engine = "deepspeed"
    elif _has_base_in(optimizer, "megatron.") or _has_base_in(chunks[0], "megatron."):
        engine = "megatron"
    else:
        engine = "torch"
    module = import_module(f"scale_bema.engines.{engine}.adapter")
    return module.build_adapter(model, optimizer, **options)


def reference_adapter_for(model: Any) -> ReferenceAdapter:
    """The adapter through which averaged weights are copied into a reference model."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The reference model is a DeepSpeed engine or a torch module, "
            f"not a {type(model).__name__}."
        )
    if _has_base_in(model, "megatron."):
        raise UnsupportedError("A Megatron-Core model cannot be the reference model.")
    if _has_base_in(model, "deepspeed.runtime.engine"):
        return import_module("scale_bema.engines.deepspeed.adapter").Reference(model)
    return import_module("scale_bema.engines.torch.adapter").build_reference(model)


def _unwrap_accelerate(optimizer: Any) -> Any:
    """Accelerate's wrapper has its `step` called for every micro-batch, so look inside it."""
    if isinstance(optimizer, list | tuple):
        return [_unwrap_accelerate(each) for each in optimizer]
    while _has_base_in(optimizer, "accelerate.optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _has_base_in(value: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)
