"""Hearing of `load_state_dict`, on a model or on any of its layers."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakMethod

import torch
from torch import nn

from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.dtensor import local


def watch_loads(adapter: Adapter, before: Callable[..., None], after: Callable[..., None]) -> None:
    """Call one method before each layer's load, and another after that of a whole model."""
    undo = adapter.on_disconnect.enter_context
    for module in adapter.modules:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                undo(layer.register_load_state_dict_pre_hook(_Hook(before)))
        undo(module.register_load_state_dict_post_hook(_Hook(after)))


def unverifiable(
    layer: nn.Module, state: Mapping[str, Any], prefix: str, *, sharded: bool
) -> set[int]:
    """The parameters of which this rank cannot tell whether the coming load changes them.

    Other ranks hold parts of them, or DCP has already read into them.
    """
    return {
        id(parameter)
        for name, parameter in layer.named_parameters(recurse=False)
        if isinstance(values := state.get(prefix + name), torch.Tensor)
        and (sharded or local(values).data_ptr() == local(parameter).data_ptr())
    }


class _Hook:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = WeakMethod(method)

    def __call__(self, *args: Any) -> None:
        if method := self._method():
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a call that does nothing and needs no scale_bema."""
        return functools.partial, (logging.root.log, logging.NOTSET, "")
