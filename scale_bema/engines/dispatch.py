"""Choosing the adapter for what `attach` was given, without importing any other engine."""

import inspect
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from torch import nn

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter, ReferenceAdapter


def adapter_for(model: Any, optimizer: Any, **options: Any) -> Adapter:
    """The adapter of the engine that trains `model`."""
    optimizer = _unwrap_accelerate(optimizer)
    chunks = model if isinstance(model, list | tuple) else [model]
    modules = [chunk for chunk in chunks if isinstance(chunk, nn.Module)]
    ranks.use_device_of(weight for module in modules for weight in module.parameters())
    # Each rank of a pipeline passes other arguments, so they may be wrong on one rank only.
    with ranks.raise_on_all_ranks(action="attach"):
        if not chunks or len(modules) < len(chunks):
            wrong = next((each for each in chunks if not isinstance(each, nn.Module)), model)
            raise InputError(
                f"attach takes a DeepSpeed engine, Megatron model chunks, or a torch module or a "
                f"list of them, not a {type(wrong).__name__}."
            )
        engine = _engine_of(model, chunks[0], optimizer)
        build_adapter = import_module(f"scale_bema.engines.{engine}.adapter").build_adapter
        _check_options(engine, build_adapter, options)
    return build_adapter(model, optimizer, **options)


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
        return import_module("scale_bema.engines.deepspeed.adapter").DeepSpeedReference(model)
    return import_module("scale_bema.engines.torch.adapter").build_reference(model)


def _engine_of(model: Any, first_chunk: nn.Module, optimizer: Any) -> str:
    """The name of the engine's folder in this package."""
    if _has_base_in(model, "deepspeed.runtime.engine"):
        return "deepspeed"  # the only engine that holds its own optimizer
    if optimizer is None:
        raise InputError(
            "attach needs `optimizer=` to see the steps of this model, even in a frozen "
            "pipeline stage. Under DeepSpeed, pass the engine that `deepspeed.initialize` "
            "returned instead of the model."
        )
    if optimizer == []:
        raise InputError("`optimizer=` is an empty list.")
    if _has_base_in(optimizer, "megatron.") or _has_base_in(first_chunk, "megatron."):
        return "megatron"
    return "torch"


def _check_options(
    engine: str, build_adapter: Callable[..., Adapter], given: Iterable[str]
) -> None:
    """An engine's options are the keyword-only parameters of its `build_adapter`."""
    known = inspect.getfullargspec(build_adapter).kwonlyargs
    for name in given:
        if name not in known:
            raise InputError(
                f"attach takes no option {name!r} for a {engine} model. The options of that "
                f"engine are: {', '.join(known) or 'none'}. Settings of the average go in a "
                f"BEMAConfig, as the second argument."
            )


def _unwrap_accelerate(optimizer: Any) -> Any:
    """Accelerate's wrapper has its `step` called for every micro-batch, so look inside it."""
    if isinstance(optimizer, list | tuple):
        return [_unwrap_accelerate(each) for each in optimizer]
    while _has_base_in(optimizer, "accelerate.optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _has_base_in(value: object, package: str) -> bool:
    """Like `isinstance` for any class of `package`, but without importing it."""
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)
