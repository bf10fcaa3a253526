"""What a swap must look after in a model besides its weights.

An evaluation changes modes, buffers and random generators, which have to come back. And some layers
hold values that they derived from their weights: tables kept in eval mode, or a merged adapter.
Those have to be rebuilt for the averaged weights, and again for the live ones.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from scale_bema.errors import UsageError
from scale_bema.sharding.shard import local_tensor

_swap_versions = itertools.count(1 << 30)
"""Values for the weights' version counters inside swaps, beyond any that training reaches."""


class Layers:
    """A model's layers, listed once for a swap, with their modes and merged adapters.

    Layers drop what they derived in `train()` or `unmerge()`, or when they see that a weight's
    version counter has changed. So each end of a swap does all three.
    """

    def __init__(self, modules: Sequence[nn.Module], *, sharded: bool) -> None:
        self._layers: list[Any] = [layer for module in modules for layer in module.modules()]
        self._modes = [layer.training for layer in self._layers]
        self._merged = {
            layer: list(getattr(layer, "merged_adapters", ()))
            for layer in filter(_is_merged, self._layers)
        }
        if any(sharded or not _can_unmerge(layer) for layer in self._merged):
            raise UsageError(
                "The live adapter is merged into the model, and would hide the average. Unmerge "
                "it first, and merge inside `with bema.swapped()`."
            )

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards, put back modes, buffers and the random state of torch, numpy and Python."""
        gpus = {weight.get_device() for weight in self._weights() if weight.is_cuda}
        if not gpus and torch.cuda.is_initialized():  # offloaded weights compute on the current one
            gpus = {torch.cuda.current_device()}
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for layer in self._layers:
                stack.enter_context(_preserve_layer(layer))
            yield

    @contextmanager
    def caches_dropped(self) -> Iterator[None]:
        """Inside, the layers hold nothing that they derived from the live weights."""
        # Unmerging and merging again would round, so merged weights come back from a copy.
        merged = (
            local_tensor(weight).data for layer in self._merged for weight in layer.parameters()
        )
        copies = [(weight, weight.to("cpu", copy=True)) for weight in merged]
        self._drop()
        try:
            yield
        finally:
            self._rebuild()
            for weight, values in copies:
                weight.copy_(values)

    def unmerged(self) -> AbstractContextManager[None]:
        """Inside, the frozen weights hold no merged adapter."""
        return self.caches_dropped() if self._merged else nullcontext()

    @contextmanager
    def caches_rebuilt(self) -> Iterator[None]:
        """Within `caches_dropped`, let the layers derive their values from the new weights."""
        weights = tuple(weight for weight in self._weights() if not weight.is_inference())
        # The counters must come back, or autograd would refuse a backward pass across the swap.
        with _unsafe_preserve_version_counter(weights):
            versions = (next(_swap_versions),) * len(weights)
            torch._C._autograd._unsafe_set_version_counter(weights, versions)
            self._rebuild()
            try:
                yield
            finally:
                self._drop()

    def _weights(self) -> set[nn.Parameter]:
        """Looked up for each use, because FSDP exchanges a layer's parameters when it reshards."""
        return {weight for layer in self._layers for weight in layer.parameters(recurse=False)}

    def _drop(self) -> None:
        for layer in self._layers:
            if not layer.training and _reacts_to_train(layer):
                layer.train()
            if _is_merged(layer) and hasattr(layer, "unmerge"):
                layer.unmerge()

    def _rebuild(self) -> None:
        for layer, training in zip(self._layers, self._modes, strict=True):
            if layer.training != training:
                layer.train(training)
        for layer, adapters in self._merged.items():
            if _is_merged(layer):
                continue  # loralib merges in `train(False)`
            if adapters:
                layer.merge(adapter_names=adapters)
            else:
                layer.merge()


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


def _is_merged(layer: nn.Module) -> bool:
    return getattr(layer, "merged", None) is True


def _reacts_to_train(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train


def _can_unmerge(layer: nn.Module) -> bool:
    return hasattr(layer, "unmerge") or (not layer.training and _reacts_to_train(layer))
