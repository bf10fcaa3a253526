"""What layers derive from their weights: tables kept in eval mode, and merged adapters.

Layers drop both in `train()` and `unmerge()`, so those are called at each end of a swap. Others
compare a weight's count of writes, which is therefore another one inside each swap.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter

from scale_bema.errors import UsageError
from scale_bema.sharding.dtensor import local

_swap_versions = itertools.count(1 << 30)


class WeightCaches:
    """Remembers the layers' modes, and which adapters are merged."""

    def __init__(self, modules: Sequence[nn.Module], *, sharded: bool) -> None:
        layers = (layer for module in modules for layer in module.modules())
        self._modes: dict[Any, bool] = {layer: layer.training for layer in layers}
        self._merged = {
            layer: list(getattr(layer, "merged_adapters", ()))
            for layer in filter(_is_merged, self._modes)
        }
        if any(sharded or not _can_unmerge(layer) for layer in self._merged):
            raise UsageError(
                "The live adapter is merged into the model, and would hide the average. Unmerge "
                "it first, and merge inside `with bema.swapped()`."
            )

    @contextmanager
    def dropped(self) -> Iterator[None]:
        """Afterwards the layers are as they were, without the rounding of a second merge."""
        merged = (local(weight).data for layer in self._merged for weight in layer.parameters())
        copies = [(weight, weight.to("cpu", copy=True)) for weight in merged]
        self._drop()
        try:
            yield
        finally:
            self._rebuild()
            for weight, values in copies:
                weight.copy_(values)

    def unmerged(self) -> AbstractContextManager[None]:
        return self.dropped() if self._merged else nullcontext()

    @contextmanager
    def rebuilt(self) -> Iterator[None]:
        """For other weights, inside `dropped`."""
        parameters = {p for layer in self._modes for p in layer.parameters(recurse=False)}
        weights = tuple(p for p in parameters if not p.is_inference())
        # The counts must come back, or autograd would refuse a backward pass across the swap.
        with _unsafe_preserve_version_counter(weights):
            versions = (next(_swap_versions),) * len(weights)
            torch._C._autograd._unsafe_set_version_counter(weights, versions)
            self._rebuild()
            try:
                yield
            finally:
                self._drop()

    def _drop(self) -> None:
        for layer in self._modes:
            if not layer.training and _reacts_to_train(layer):
                layer.train()
            if _is_merged(layer) and hasattr(layer, "unmerge"):
                layer.unmerge()

    def _rebuild(self) -> None:
        for layer, training in self._modes.items():
            if layer.training != training:
                layer.train(training)
        for layer, adapters in self._merged.items():
            if not _is_merged(layer):
                layer.merge(adapter_names=adapters) if adapters else layer.merge()


def _is_merged(layer: nn.Module) -> bool:
    return getattr(layer, "merged", None) is True


def _reacts_to_train(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train


def _can_unmerge(layer: nn.Module) -> bool:
    return hasattr(layer, "unmerge") or (not layer.training and _reacts_to_train(layer))
