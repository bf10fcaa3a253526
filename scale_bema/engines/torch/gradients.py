"""Protecting training's gradients from a backward pass inside a swap."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scale_bema.engines.torch import fsdp


@contextmanager
def stashed(model: nn.Module, ddp: DistributedDataParallel | None) -> Iterator[None]:
    """The block starts without gradients. Its own are dropped, and the earlier ones come back."""
    kept = [(owner, name, getattr(owner, name)) for owner, name, _ in _slots(model)]
    copies = []
    if ddp is not None:
        # A no-grad forward clears this flag, and DDP would then skip its next buffer broadcast.
        kept.append((ddp, "require_forward_param_sync", ddp.require_forward_param_sync))
        if ddp.gradient_as_bucket_view:  # a backward pass writes to the same buckets
            copies = [(p.grad, p.grad.clone()) for p in model.parameters() if p.grad is not None]
    _clear(model)
    try:
        yield
    finally:
        _clear(model)
        for gradient, values in copies:
            gradient.copy_(values)
        for owner, name, value in kept:
            setattr(owner, name, value)


def _slots(model: nn.Module) -> list[fsdp.Slot]:
    return [*((p, "grad", None) for p in model.parameters()), *fsdp.gradient_slots(model)]


def _clear(model: nn.Module) -> None:
    for owner, name, blank in _slots(model):
        setattr(owner, name, blank)
