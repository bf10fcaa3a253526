"""The live weights of an adapter, which are there with or without an average."""

from collections.abc import Iterator
from contextlib import contextmanager

from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import LazyShard, with_tensors


def trained_shards(adapter: Adapter) -> list[LazyShard]:
    """The masters, to be written in the model's dtype."""
    return [
        LazyShard.of(shard, master, working.dtype)
        for shards, master, working in zip(
            adapter.shards, adapter.masters(), adapter.working(), strict=True
        )
        for shard in shards
    ]


def unaveraged_shards(adapter: Adapter) -> list[LazyShard]:
    return [LazyShard.of(*pair) for pair in adapter.unaveraged()]


def live_shards(adapter: Adapter) -> list[LazyShard]:
    """Every tensor that the model computes with."""
    pairs = [*with_tensors(adapter.shards, adapter.working()), *adapter.unaveraged()]
    return [LazyShard.of(*pair) for pair in pairs]


@contextmanager
def rewriting(adapter: Adapter) -> Iterator[None]:
    """Let the block write to the masters, and then make the model compute with them."""
    adapter.prepare_write()
    yield
    for master, working in zip(adapter.masters(), adapter.working(), strict=True):
        working.data.copy_(master.data)
    adapter.refresh_model()
