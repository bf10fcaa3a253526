"""Loading local tensors from a store in two phases, so that a failure changes nothing."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch

from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Shard, TensorSpec


class Source(Protocol):
    """A store, or what stands in for one."""

    meta: Any
    tensors: dict[str, dict[str, TensorSpec]]
    """The whole tensors by group and name, the same on every rank."""

    @property
    def folder(self) -> object:
        """What messages call it."""

    def pieces(self, group: str, shard: Shard) -> list[LazyShard]:
        """The pieces that hold the elements of `shard`. Raises if some are missing."""


def untrained(source: object, key: str) -> str:
    return f"{source} is from another model: it has {key}, which this one lacks or cannot train."


class PendingLoad:
    """Copies that have been checked and not yet made. Every rank calls every method."""

    def __init__(self, store: Source) -> None:
        self._store = store
        self._action = f"Reading {store.folder}"
        self._copies: list[tuple[Shard, torch.Tensor, list[LazyShard]]] = []

    def check(self, group: str, targets: Iterable[tuple[Shard, torch.Tensor]]) -> None:
        """Verify that `group` has exactly the ranks' tensors, undamaged, and note the copies."""
        keys = set()
        with ranks.raise_on_all_ranks(CheckpointError, self._action):
            for shard, local in targets:
                self._copies.append((shard, local, self._store.pieces(group, shard)))
                keys.add(shard.key)
        stored = list(self._store.tensors[group])
        holders = ranks.all_reduce_sum([key in keys for key in stored])
        if extra := [key for key, count in zip(stored, holders, strict=True) if not count]:
            raise CheckpointError(untrained(self._store.folder, extra[0]))

    def apply(self) -> None:
        with ranks.raise_on_all_ranks(CheckpointError, self._action):
            for shard, local, pieces in self._copies:
                assembly.fill(shard, shard.view(local.data), pieces)
        self._copies.clear()  # closes the files: NFS cannot delete a folder while they are open
