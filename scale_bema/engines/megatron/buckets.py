"""The buckets of Megatron's data-parallel wrapper, and the all-gathers that fill them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def gathering(chunks: Sequence[Any]) -> list[Any]:
    """The chunks whose wrapper gathers weights after a step."""
    options = "use_distributed_optimizer", "overlap_param_gather"
    configs = ((chunk, getattr(chunk, "ddp_config", None)) for chunk in chunks)
    return [chunk for chunk, config in configs if any(getattr(config, o, False) for o in options)]


def is_sharded(group: Any) -> bool:
    """Whether a bucket group has flat weights, of which each rank updates a slice."""
    compact = getattr(group, "num_optimizer_shards", 1) is None  # a layer-wise optimizer's layout
    return group.ddp_config.use_distributed_optimizer and not compact


def finish_gathers(chunks: Sequence[Any]) -> None:
    """Otherwise `gather` would only wait for a pending one, and would not send the new weights."""
    for group in _groups(chunks):
        if group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)


def gather(chunks: Sequence[Any]) -> None:
    """Send each rank's slices of the sharded buckets to the others. The caller sends the rest."""
    for chunk in chunks:
        groups = _groups([chunk])
        if all(map(is_sharded, groups)):
            chunk.start_param_sync(force_sync=True)
            continue
        for group in groups:
            if is_sharded(group):
                chunk._start_bucket_group_param_sync(group, force_sync=True)
            else:  # its own gather would pass through the gradient buffer, and zero it
                group.param_gather_dispatched = True


@contextmanager
def preserve_due_gathers(chunks: Sequence[Any]) -> Iterator[None]:
    """Backward flags each bucket for an all-gather after the optimizer's step.

    A swap between backward and step would clear the flag, and leave the weights one step behind.
    """
    flagged = [group for group in _groups(chunks) if not group.param_gather_dispatched]
    try:
        yield
    finally:
        for group in flagged:
            group.param_gather_dispatched = group.param_gather_handle is not None


def _groups(chunks: Sequence[Any]) -> list[Any]:
    return [
        g for chunk in chunks for g in chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    ]
