"""A few elements of each trained tensor, which tell whether weights and an average belong together.

They are the start of the tensor's first row, and so the same elements in every layout.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from scale_bema.sharding.shard import Shard, with_tensors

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


def _place(shard: Shard) -> tuple[Shard, Any] | None:
    *rows, first = shard.offset or (0,)
    if any(rows) or first >= ELEMENTS or not shard.numel:
        return None
    width, held = (shard.shape or (1,))[-1], (shard.size or (1,))[-1]
    shape, size = (min(width, ELEMENTS),), (min(held, ELEMENTS - first),)
    stored = replace(shard, shape=shape, offset=(first,), size=size, start=0)
    return stored, (*rows, slice(*size)) if shard.shape else None


def take(
    shards: Iterable[Iterable[Shard]], masters: Sequence[torch.Tensor]
) -> list[tuple[Shard, torch.Tensor]]:
    """This rank's share of the fingerprint, on the host."""
    views = ((part.stored, part.read(masters[part.master])) for part in parts(shards))
    return [(stored, view.to("cpu", torch.float32, copy=True)) for stored, view in views]


def matches(
    taken: Iterable[tuple[Shard, torch.Tensor]],
    saved: Mapping[Shard, torch.Tensor],
    *,
    roughly: bool = False,
) -> bool:
    """Equal where both have values, but for the rounding of weights that were stored in 16 bits.

    `roughly` allows for FP8 and a schedule-free optimizer's other mode, and only tells runs apart.
    """
    pairs = [(values, saved[shard]) for shard, values in taken if shard in saved]
    if not pairs:
        return True
    now, then = (torch.cat(side) for side in zip(*pairs, strict=True))
    if roughly:
        return bool(torch.dist(now, then) <= then.norm() / 4)
    return torch.allclose(now, then, rtol=2**-8, atol=1e-7)


class Packer:
    """Like `take`, but with one kernel per master, to keep the blocking part of a save short."""

    def __init__(self) -> None:
        self._shards: list[Sequence[Shard]] = []
        self._stored: list[list[Shard]] = []
        self._indices: list[torch.Tensor] = []

    def take(
        self, shards: Sequence[Sequence[Shard]], masters: Sequence[torch.Tensor]
    ) -> list[tuple[Shard, torch.Tensor]]:
        if (current := [list(some) for some in shards]) != self._shards:
            self._shards, self._stored, self._indices = list(current), [], []
            for some in shards:
                stored, indices = [], list[int]()
                for part in parts([some]):
                    stored.append(replace(part.stored, start=len(indices)))
                    indices += range(part.shard.start, part.shard.start + part.stored.numel)
                self._stored.append(stored)
                self._indices.append(torch.tensor(indices, dtype=torch.int64, device="cpu"))
        self._indices = [i.to(m.device) for i, m in zip(self._indices, masters, strict=True)]
        packed = (m.detach().take(i).float() for i, m in zip(self._indices, masters, strict=True))
        return with_tensors(self._stored, packed)
