"""A few elements of each trained tensor, which tell whether weights and an average belong together.

They are the start of the tensor's first row, and so the same elements in every layout.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from scale_bema.sharding.shard import Shard

GROUP = "fingerprint"
"""Its name beside the tensors of a saved state."""
ELEMENTS = 64


class Part(NamedTuple):
    """What one shard holds of its tensor's fingerprint."""

    stored: Shard
    """Its place in the fingerprint, which is a vector."""
    master: int
    shard: Shard
    region: Any

    def read(self, master: torch.Tensor) -> torch.Tensor:
        return self.shard.view(master.detach())[self.region]


def parts(shards: Iterable[Iterable[Shard]]) -> list[Part]:
    return [
        Part(place[0], master, shard, place[1])
        for master, some in enumerate(shards)
        for shard in some
        if (place := _place(shard))
    ]


@functools.lru_cache(maxsize=1 << 15)  # training waits while a save finds the parts
def _place(shard: Shard) -> tuple[Shard, Any] | None:
    *rows, first = shard.offset or (0,)
    if any(rows) or first >= ELEMENTS or not shard.numel:
        return None
    width, held = (shard.shape or (1,))[-1], (shard.size or (1,))[-1]
    shape, size = (min(width, ELEMENTS),), (min(held, ELEMENTS - first),)
    stored = replace(shard, shape=shape, offset=(first,), size=size, start=0)
    return stored, (*rows, slice(*size)) if shard.shape else None


def take(
    shards: Iterable[Iterable[Shard]], masters: Sequence[torch.Tensor], *, copy: bool = True
) -> list[tuple[Shard, torch.Tensor]]:
    """This rank's share of the fingerprint: a copy on the host, or else views where possible."""
    views = ((part.stored, part.read(masters[part.master]).float()) for part in parts(shards))
    return [(stored, view.to("cpu", copy=True) if copy else view) for stored, view in views]
