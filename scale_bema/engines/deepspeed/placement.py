"""Where each of a module's tensors lies in the whole model, before ZeRO partitions it.

A pipeline rank holds some layers, an expert rank some experts, and an AutoTP rank a block of each
matrix. A local name or shape does not show this, so it is worked out from the process groups.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import deepspeed.comm as dist
import numpy as np
import torch
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import nn

from scale_bema.engines.deepspeed import zero3
from scale_bema.errors import UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard, slice_shards

_EXPERT = re.compile(r"(.*?)\.?deepspeed_moe\.experts\.deepspeed_experts\.(\d+)\.")
_AUTOTP_METADATA = "ds_autotp_universal_checkpoint_meta"
_SPLIT_AXIS = {
    ("LinearLayer", "weight"): 0,
    ("LinearLayer", "bias"): 0,
    ("LinearAllreduce", "weight"): 1,
    ("LinearAllreduce", "bias"): None,
}
"""The axis that AutoTP splits, by layer class and parameter. Fused layers split differently."""


class Placement(NamedTuple):
    """A local parameter or buffer, with its shards in the whole model."""

    tensor: Any
    shards: list[Shard]
    """Marked as owned, unless another pipeline stage or tensor rank stores the same elements."""
    first_replica: bool
    """Whether this is the first of the data-parallel ranks that hold the tensor."""

    def replicated(self) -> list[Shard]:
        """The shards of a tensor that ZeRO leaves whole on every data-parallel rank."""
        return [replace(s, owned=s.owned and self.first_replica) for s in self.shards]

    def zero3_slice(self, at: int = 0) -> list[Shard]:
        """This rank's part of a stage 3 parameter. The last ranks' parts may be padding."""
        size = self.tensor.ds_tensor.ds_numel
        begin = dist.get_rank(self.tensor.ds_process_group) * size
        return slice_shards(self.shards, begin, begin + size, at=at)

    def local_shards(self) -> list[tuple[Shard, torch.Tensor]]:
        """What this rank holds of the tensor, each shard with the local tensor that it lies in."""
        if getattr(self.tensor, "ds_tensor", None) is not None:
            return [(shard, zero3.local_partition(self.tensor)) for shard in self.zero3_slice()]
        return [(shard, self.tensor) for shard in self.replicated()]


def place(engine: Any, module: nn.Module) -> list[Placement]:
    """Every parameter and persistent buffer. A tied one is listed once, under its first name."""
    _check_mappable(engine, module)
    has_autotp = engine.autotp_size() > 1
    tensor_rank = groups.get_tensor_model_parallel_rank() if has_autotp else 0
    first_data_rank = dist.get_rank(engine.seq_data_parallel_group) == 0
    placements = []
    for name, tensor in _named_tensors(module):
        shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
        if expert := _EXPERT.match(name):
            # Each rank numbers its experts from 0, so the key gets the number in the whole layer.
            moe: Any = module.get_submodule(expert[1])
            group = moe.expert_group_name
            first_expert = groups._get_expert_parallel_rank(group) * moe.num_local_experts
            key = f"{name[: expert.start(2)]}{first_expert + int(expert[2])}{name[expert.end(2) :]}"
            first = groups._get_expert_data_parallel_rank(group) == 0
            placements.append(Placement(tensor, [Shard.whole(key, shape)], first))
        elif has_autotp and (shards := _autotp_shards(module, name, tensor)) is not None:
            placements.append(Placement(tensor, shards, first_data_rank))
        else:
            # Every tensor rank has all of it, as does each stage that it is tied to.
            owned = tensor_rank == 0 and not _tied_to_earlier_stage(name, module)
            shards = [Shard.whole(name, shape, owned=owned)]
            placements.append(Placement(tensor, shards, first_data_rank))
    return placements


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters()
    for name, buffer in module.named_buffers():
        path, _, leaf = name.rpartition(".")
        if leaf not in module.get_submodule(path)._non_persistent_buffers_set:
            yield name, buffer


def _check_mappable(engine: Any, module: nn.Module) -> None:
    if ranks.world_size() != dist.get_world_size():
        raise UnsupportedError(
            f"A DeepSpeed engine spans all {dist.get_world_size()} ranks of the job, so it takes "
            f"no `process_group` of {ranks.world_size()}. Leave that out, and attach on every rank."
        )
    if engine.zenflow:
        raise UnsupportedError("ZenFlow is not supported: it stores every matrix transposed.")
    if engine.zero_quantized_nontrainable_weights():
        raise UnsupportedError("`zero_quantized_nontrainable_weights` is not supported.")
    stages = getattr(engine, "num_stages", 1) if engine.pipeline_parallelism else 1
    # Any ranks that data, pipeline and AutoTP parallelism do not account for split the model too.
    known = dist.get_world_size(engine.seq_data_parallel_group) * stages
    if known * max(engine.autotp_size(), 1) != dist.get_world_size():
        raise UnsupportedError(
            "This engine has model parallelism from a custom `mpu`, which does not say where a "
            "rank's weights lie in the whole model. Use AutoTP or Megatron-Core."
        )
    for layer in module.modules():
        if type(layer).__name__ == "AutoEPMoELayer":
            raise UnsupportedError("DeepSpeed's AutoEP is not supported; its `MoE` layer is.")
        if isinstance(layer, MoE) and layer.enable_expert_tensor_parallelism:
            raise UnsupportedError("`enable_expert_tensor_parallelism` is not supported.")


def _tied_to_earlier_stage(name: str, module: Any) -> bool:
    prefix, _, rest = name.partition(".")
    tie = getattr(module, "tied_comms", {}).get(rest.partition(".")[0])
    return prefix == "tied_modules" and tie is not None and tie["ranks"][0] != dist.get_rank()


# AutoTP


def check_even_splits(placements: Iterable[Placement]) -> None:
    """A split without a map is taken to be even. If it is not, ranks derive different shapes."""
    shapes = {shard.key: shard.shape for placement in placements for shard in placement.shards}
    with ranks.use_process_group(groups.get_tensor_model_parallel_group()):
        theirs = ranks.broadcast_object(ranks.gather_object(shapes))
    for name, shape in shapes.items():
        if any(other.get(name, shape) != shape for other in theirs):
            raise _unmappable(name)


def _autotp_shards(module: nn.Module, name: str, tensor: torch.Tensor) -> list[Shard] | None:
    """This rank's blocks of the tensor, or None if every tensor rank has all of it."""
    metadata = getattr(tensor, _AUTOTP_METADATA, {})
    if metadata.get("replicated", not getattr(tensor, "tensor_model_parallel", False)):
        return None
    rank = groups.get_tensor_model_parallel_rank()
    if affine_map := metadata.get("conversion", {}).get("affine_map"):
        return list(_blocks(name, affine_map, rank))
    # Older releases keep no map, so the layer's class has to tell.
    path, _, leaf = name.rpartition(".")
    kind = type(module.get_submodule(path)).__name__, leaf
    if kind not in _SPLIT_AXIS:
        raise _unmappable(name)
    if (axis := _SPLIT_AXIS[kind]) is None:
        return None
    size = tuple(getattr(tensor, "ds_shape", tensor.shape))
    whole, offset = list(size), [0] * len(size)
    whole[axis] *= groups.get_tensor_model_parallel_world_size()
    offset[axis] = rank * size[axis]
    return [Shard(name, tuple(whole), tuple(offset), size)]


def _blocks(name: str, affine_map: dict[str, Any], rank: int) -> Iterator[Shard]:
    """The map describes a rank's part as strided blocks. Only rectangular ones can be shards."""
    from deepspeed.checkpoint.affine import ParamAffineMap  # only in releases that keep maps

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


def _unmappable(name: str) -> UnsupportedError:
    return UnsupportedError(f"AutoTP splits {name} in a way that cannot be mapped.")
