"""Hearing of `load_state_dict`, on a model or on any of its layers."""

import functools
import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from torch import nn

from scale_bema.sharding.adapter import Adapter


def watch_loads(adapter: Adapter, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call one method before each layer's load, and another after that of a whole model."""
    undo = adapter.on_disconnect.enter_context
    for module in adapter.modules:
        # Called on the class, because a scripted module refuses them as its own methods.
        undo(nn.Module.register_load_state_dict_post_hook(module, _Hook(after)))
        for layer in module.modules():
            undo(nn.Module.register_load_state_dict_pre_hook(layer, _Hook(before)))


class _Hook:
    def __init__(self, method: Callable[[], None]) -> None:
        self._method = WeakMethod(method)

    def __call__(self, *_: Any) -> None:
        if method := self._method():
            method()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a call that does nothing and needs no scale_bema."""
        return functools.partial, (logging.root.log, logging.NOTSET, "")
