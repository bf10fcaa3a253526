"""Which part of a whole tensor AutoTP gives this rank."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from deepspeed.utils import groups
from torch import nn

from scale_bema.errors import UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard

_METADATA = "ds_autotp_universal_checkpoint_meta"
_SPLIT_AXIS = {
    ("LinearLayer", "weight"): 0,
    ("LinearLayer", "bias"): 0,
    ("LinearAllreduce", "weight"): 1,
    ("LinearAllreduce", "bias"): None,
}
"""By a layer's class and a parameter's name. Subclasses, such as fused layers, split otherwise."""


def autotp_shards(module: nn.Module, name: str, tensor: torch.Tensor) -> list[Shard] | None:
    """None for a tensor that every tensor rank has whole."""
    metadata = getattr(tensor, _METADATA, {})
    if metadata.get("replicated", not getattr(tensor, "tensor_model_parallel", False)):
        return None
    rank = groups.get_tensor_model_parallel_rank()
    if affine_map := metadata.get("conversion", {}).get("affine_map"):
        return list(_blocks(name, affine_map, rank))
    # Older releases keep no map.
    path, _, leaf = name.rpartition(".")
    place = type(module.get_submodule(path)).__name__, leaf
    if place not in _SPLIT_AXIS:
        raise _unmappable(name)
    if (axis := _SPLIT_AXIS[place]) is None:
        return None
    size = tuple(getattr(tensor, "ds_shape", tensor.shape))
    whole, offset = list(size), [0] * len(size)
    whole[axis] *= groups.get_tensor_model_parallel_world_size()
    offset[axis] = rank * size[axis]
    return [Shard(name, tuple(whole), tuple(offset), size)]


def check_shapes_agree(shapes: dict[str, tuple[int, ...]]) -> None:
    """A split without a map is taken to be even. If it is not, ranks derive different shapes."""
    with ranks.among(groups.get_tensor_model_parallel_group()):
        theirs = ranks.broadcast_object(ranks.gather_object(shapes))
    for name, shape in shapes.items():
        if any(other.get(name, shape) != shape for other in theirs):
            raise _unmappable(name)


def _unmappable(name: str) -> UnsupportedError:
    return UnsupportedError(f"AutoTP splits {name} in a way that cannot be mapped.")


def _blocks(name: str, affine_map: dict[str, Any], rank: int) -> Iterator[Shard]:
    """The map describes a rank's part as strided blocks. Only rectangular ones can be shards."""
    from deepspeed.checkpoint.affine import ParamAffineMap  # as new as the maps

    split = ParamAffineMap.from_dict(affine_map)
    whole = split.logical_shape
    for block in split.pieces_by_rank[rank]:
        if not block.numel:
            continue
        if (
            block.scale != 1
            or len(block.shape) != len(whole)
            or not _has_strides_of(whole, block.shape, block.source_strides)
            or not _has_strides_of(block.shape, block.shape, block.dest_strides)
        ):
            raise _unmappable(name)
        offset = tuple(int(index) for index in np.unravel_index(block.source_offset, whole))
        owned = rank == min(block.locations)
        yield Shard(name, whole, offset, block.shape, block.dest_offset, owned)


def _has_strides_of(
    dense: tuple[int, ...], size: tuple[int, ...], strides: tuple[int, ...]
) -> bool:
    """Whether a block of `size` steps through memory like a contiguous tensor of shape `dense`."""
    return all(
        length == 1 or stride == math.prod(dense[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(size, strides, strict=True))
    )
