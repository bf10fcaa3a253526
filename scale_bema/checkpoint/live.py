"""The live weights of an adapter, which are there with or without an average."""

from collections.abc import Iterator
from contextlib import contextmanager

from scale_bema.averaging.adapter import Adapter
from scale_bema.averaging.shard import Piece


def trained_pieces(adapter: Adapter) -> list[Piece]:
    """The masters, to be written in the model's dtype."""
    return [
        Piece.of(shard, master, working.dtype)
        for shards, master, working in zip(
            adapter.shards, adapter.masters(), adapter.working(), strict=True
        )
        for shard in shards
    ]


def unaveraged_pieces(adapter: Adapter) -> list[Piece]:
    return [Piece.of(*pair) for pair in adapter.unaveraged()]


@contextmanager
def rewriting(adapter: Adapter) -> Iterator[None]:
    """Let the block write to the masters, and then make the model compute with them."""
    adapter.settle()
    yield
    for master, working in zip(adapter.masters(), adapter.working(), strict=True):
        working.data.copy_(master.data)
    adapter.publish()
