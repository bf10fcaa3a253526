"""A few elements of each trained tensor, saved with a state to tell which weights it belongs to.

They are the start of the tensor's first row, and so the same elements in every parallel layout.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from scale_bema.sharding.shard import Shard, with_tensors

GROUP = "fingerprint"
"""The sample's name in a saved state. It is part of the stored format."""
ELEMENTS = 64


class Part(NamedTuple):
    """What one shard holds of its tensor's sample."""

    stored: Shard
    """Its place in the sample, which is a vector."""
    master: int
    """The index of the master that holds `shard`."""
    shard: Shard
    region: Any
    """The index of the sampled elements within `shard`."""

    def read(self, master: torch.Tensor) -> torch.Tensor:
        return self.shard.view(master.detach())[self.region]


def parts(shards: Iterable[Iterable[Shard]]) -> list[Part]:
    found = []
    for master, some in enumerate(shards):
        for shard in some:
            *row, column = shard.offset or (0,)  # a scalar counts as a vector of one element
            if any(row) or column >= ELEMENTS or not shard.numel:
                continue
            width = min((shard.shape or (1,))[-1], ELEMENTS)
            held = min((shard.size or (1,))[-1], ELEMENTS - column)
            stored = replace(shard, shape=(width,), offset=(column,), size=(held,), start=0)
            found.append(Part(stored, master, shard, (*row, slice(held)) if shard.shape else None))
    return found


def take(
    shards: Iterable[Iterable[Shard]], masters: Sequence[torch.Tensor]
) -> list[tuple[Shard, torch.Tensor]]:
    """This rank's share of the sample, on the host."""
    views = ((part.stored, part.read(masters[part.master])) for part in parts(shards))
    return [(stored, view.to("cpu", torch.float32, copy=True)) for stored, view in views]


def matches(
    taken: Iterable[tuple[Shard, torch.Tensor]],
    saved: Mapping[Shard, torch.Tensor],
    *,
    roughly: bool = False,
) -> bool:
    """Whether two samples agree where both have values, up to the rounding of 16-bit weights.

    With `roughly` it only tells different runs apart. That allows for weights that were stored in
    FP8, and for those of a schedule-free optimizer, which differ between its train and eval modes.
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
        # The indices are computed once, and again only when the shards have changed.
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
