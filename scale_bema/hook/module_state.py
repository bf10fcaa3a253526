"""What an evaluation changes in a model besides its weights."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def preserve_module_state(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put back modes, buffers and the random state of torch, numpy and Python."""
    gpus = {p.get_device() for module in modules for p in module.parameters() if p.is_cuda}
    if not gpus and torch.cuda.is_initialized():  # offloaded weights compute on the current one
        gpus = {torch.cuda.current_device()}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for layer in (layer for module in modules for layer in module.modules()):
            stack.enter_context(_preserve_layer(layer))
        yield


@contextmanager
def _preserve_layer(layer: nn.Module) -> Iterator[None]:
    training, attributes, buffers = layer.training, dict(vars(layer)), dict(layer._buffers)
    copies = [(b, b.detach().clone()) for b in buffers.values() if b is not None and not b.is_meta]
    try:
        yield
    finally:
        layer.training = training
        # A layer that rebuilds a cache, such as a rotary table, notes its size in an attribute.
        # Elsewhere attributes stay: they may hold the evaluation's results, as in torchmetrics.
        caches = layer._non_persistent_buffers_set
        if any(layer._buffers.get(name) is not buffers.get(name) for name in caches):
            vars(layer).clear()
            vars(layer).update(attributes)
        for name in set(layer._buffers.keys()) - buffers.keys():
            del layer._buffers[name]
        for name, buffer in buffers.items():
            layer._buffers[name] = buffer
        for original, values in copies:
            with torch.inference_mode(original.is_inference()):
                if original.shape != values.shape or original.device != values.device:
                    original.data = values
                elif not (original.layout is torch.strided and 0 in original.stride()):  # expanded
                    original.data.copy_(values)
