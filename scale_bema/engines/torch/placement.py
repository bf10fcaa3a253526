"""Where this rank's part of a plain tensor or of a DTensor lies in the whole."""

import itertools
import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from scale_bema.errors import UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.dtensor import local
from scale_bema.sharding.shard import Shard

MAX_BOXES = 1 << 16
"""The most shards of one tensor on one rank. A fused gate and up projection has two per expert."""

Run = tuple[int, int]
"""Consecutive indices, as (start, length)."""


def local_shards(
    tensors: Mapping[str, torch.Tensor], first_rank: int
) -> list[tuple[Shard, torch.Tensor]]:
    """What this rank holds of `tensors`, each shard with the local tensor that it lies in."""
    return [(s, local(t)) for key, t in tensors.items() for s in shards_of(key, t, first_rank)]


def shards_of(key: str, tensor: torch.Tensor, first_rank: int) -> list[Shard]:
    """The shards that make up `local(tensor)`.

    `first_rank` is the global rank of the first to hold the tensor. Its replica is the owner.
    """
    if not isinstance(tensor, DTensor) or not tensor.numel():
        owned = not dist.is_initialized() or dist.get_rank() == first_rank
        return [Shard.whole(key, tensor.shape, owned=owned)]
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        raise UnsupportedError(f"{key} is a DTensor whose mesh leaves out rank {ranks.rank()}.")
    runs = [_runs(indices) for indices in _local_indices(key, tensor, list(coordinate))]
    # With data parallelism outside the mesh, there are several meshes.
    owned = first_rank in tensor.device_mesh.mesh and all(
        index == 0
        for index, placement in zip(coordinate, tensor.placements, strict=True)
        if placement.is_replicate()
    )
    shards, start = [], 0
    for box in itertools.product(*_row_major(key, runs)):
        offset, size = tuple(run[0] for run in box), tuple(run[1] for run in box)
        shards.append(Shard(key, tuple(tensor.shape), offset, size, start, owned))
        start += math.prod(size)
    return shards


def _local_indices(key: str, tensor: DTensor, coordinate: list[int]) -> list[torch.Tensor]:
    """For each dimension, the indices of the whole tensor that this rank holds.

    Each placement splits a vector of indices just as it split the tensor, which also covers the
    interleaved order that FSDP2 on top of tensor parallelism gives.
    """
    unmappable = UnsupportedError(
        f"{key} is a DTensor with placements {tensor.placements}, which cannot be mapped."
    )
    indices = [torch.arange(length, device="cpu") for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        split, dim = getattr(placement, "_split_tensor", None), getattr(placement, "dim", None)
        if split is None or dim is None:
            raise unmappable
        shape = [1] * tensor.ndim
        shape[dim] = len(indices[dim])
        mesh_size = tensor.device_mesh.size(axis)
        parts, _ = split(indices[dim].view(shape), mesh_size, with_padding=False)
        indices[dim] = parts[coordinate[axis]].flatten()
    size, found = torch.Size(map(len, indices)), local(tensor)
    if size != found.shape and (size.numel() or found.numel()):
        raise unmappable
    return indices


def _runs(indices: torch.Tensor) -> list[Run]:
    breaks = (indices.diff() != 1).nonzero().flatten() + 1
    return [(int(part[0]), len(part)) for part in indices.tensor_split(breaks) if len(part)]


def _row_major(key: str, runs: list[list[Run]]) -> list[list[Run]]:
    """Cut `runs` further, until each box of their product is contiguous in the local tensor."""
    last = max((dim for dim, some in enumerate(runs) if len(some) > 1), default=0)
    singles = [[(first + i, 1) for first, n in some for i in range(n)] for some in runs[:last]]
    cut = [*singles, *runs[last:]]
    if math.prod(map(len, cut)) > MAX_BOXES:
        raise UnsupportedError(f"{key} is split into more than {MAX_BOXES} blocks on each rank.")
    return cut
