"""Where a rank's tensors lie in the whole model, as Megatron's own checkpoints would put them.

A model's `sharded_state_dict` says which block of each whole tensor this rank holds under tensor,
pipeline and expert parallelism, and whether another rank has the same block.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import nn

from scale_bema.engines.megatron import fp8_weights, fsdp
from scale_bema.errors import UnsupportedError
from scale_bema.sharding.shard import Shard


@dataclass
class Placement:
    """A local parameter or buffer, with its shards in the whole model."""

    name: str
    tensor: torch.Tensor
    shards: list[Shard] = field(default_factory=list)
    """Their `owned` ignores data parallelism, so combine it with `first_replica`."""
    first_replica: bool = True
    """Whether this is the first of the data-parallel ranks that hold the tensor."""


def unwrapped(chunk: nn.Module) -> Any:
    """The model inside data-parallel and half-precision wrappers."""
    while isinstance(getattr(chunk, "module", None), nn.Module):
        chunk = chunk.get_submodule("module")
    return chunk


def place(chunks: Sequence[nn.Module]) -> list[Placement]:
    """Every parameter, and every buffer that a checkpoint would hold."""
    placements = []
    for chunk in chunks:
        with _plain_stand_ins(chunk) as originals:
            for placement in _place_chunk(chunk):
                placement.tensor = originals.get(placement.tensor, placement.tensor)
                placements.append(placement)
    return placements


@contextmanager
def _plain_stand_ins(chunk: nn.Module) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """Put plain parameters in place of FP8 ones and Megatron-FSDP's, whose views have no address.

    Yields the original of each. The stand-ins' memory is never touched, so it costs nothing.
    """
    if fsdp.is_wrapped(chunk):
        originals = fsdp.originals(chunk)
    else:
        originals = {p: p for p in chunk.parameters() if fp8_weights.is_fp8(p)}
    stand_ins = {}
    for present, original in originals.items():
        empty = torch.empty(original.shape, dtype=original.dtype, device="cpu")
        stand_ins[present] = nn.Parameter(empty)
        vars(stand_ins[present]).update(vars(original))  # such as its tensor-parallel attributes
    with ExitStack() as undo:
        for layer in chunk.modules():
            for name, present in [*layer.named_parameters(recurse=False)]:
                if present in stand_ins:
                    layer._parameters[name] = stand_ins[present]
                    undo.callback(layer._parameters.__setitem__, name, present)
        yield {stand_ins[present]: original for present, original in originals.items()}


def _place_chunk(chunk: nn.Module) -> list[Placement]:
    model = unwrapped(chunk)
    for name, parameter in model.named_parameters():
        kind = type(parameter)
        wraps_values = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps_values or kind.__module__.startswith("megatron."):
            raise UnsupportedError(
                f"{name} is a {kind.__name__}. Under Megatron, scale_bema averages only plain "
                f"parameters, and those of --fp8-param-gather with a per-tensor or blockwise scale."
            )
    named = [*model.named_parameters(), *model.named_buffers()]
    local = [Placement(name, tensor) for name, tensor in named if tensor.numel()]
    # Entries of the sharded state dict are views, such as the halves of a gated MLP's first
    # matrix, so only their memory address tells which parameter they belong to.
    by_address = sorted(local, key=lambda placement: placement.tensor.data_ptr())
    addresses = [placement.tensor.data_ptr() for placement in by_address]
    for entry in _sharded_tensors(chunk):
        holder = by_address[bisect_right(addresses, entry.data.data_ptr()) - 1]
        start = (entry.data.data_ptr() - holder.tensor.data_ptr()) // holder.tensor.itemsize
        inside = 0 <= start <= holder.tensor.numel() - entry.data.numel()
        if inside and entry.data.is_contiguous() and holder.tensor.is_contiguous():
            _add_shard(holder, entry, start)
    for placement in local:
        if placement.shards or isinstance(placement.tensor, nn.Parameter):
            _check_covered(placement, model)
    return [placement for placement in local if placement.shards]


def _sharded_tensors(chunk: nn.Module) -> Iterator[ShardedTensor]:
    model = unwrapped(chunk)
    if not hasattr(model, "sharded_state_dict"):
        raise UnsupportedError(
            f"{type(model).__name__} has no `sharded_state_dict`, which is how a Megatron model "
            f"tells where its parameters lie in the whole."
        )
    # With the layer's number in the key, a key means the same in every pipeline layout.
    metadata: dict[str, Any] = {"non_homogeneous_layers": True}
    if hasattr(chunk, "dp_cp_group"):
        metadata["dp_cp_group"] = chunk.dp_cp_group
    # Call the class's method: the adapter wraps the instance's, to raise inside a swap.
    for value in nested_values(type(model).sharded_state_dict(model, metadata=metadata)):
        built = [value.build()] if isinstance(value, ShardedTensorFactory) else [value]
        for entry in nested_values(built):
            if isinstance(entry, ShardedTensor) and entry.data.numel():
                yield entry


def _add_shard(holder: Placement, entry: ShardedTensor, start: int) -> None:
    # The last part of a replica id is the data-parallel rank. The others number the copies on other
    # tensor ranks and pipeline stages, as of a norm or a tied embedding. Copy 0 is the one stored.
    replica = entry.replica_id if isinstance(entry.replica_id, tuple) else (entry.replica_id,)
    *model_parallel_replica, data_rank = replica
    holder.first_replica = data_rank == 0
    shard = Shard(
        entry.key,
        tuple(entry.global_shape),
        tuple(entry.global_offset),
        (1,) * entry.prepend_axis_num + tuple(entry.local_shape),
        start,
        owned=not any(model_parallel_replica),
        padded=entry.allow_shape_mismatch,
    )
    for index, known in enumerate(holder.shards):
        if known.start == start:  # a tied parameter, under its second name
            holder.shards[index] = replace(known, owned=known.owned or shard.owned)
            return
    holder.shards.append(shard)


def _check_covered(placement: Placement, model: nn.Module) -> None:
    if sum(shard.numel for shard in placement.shards) != placement.tensor.numel():
        name = placement.name
        layer = model.get_submodule(name.rpartition(".")[0])
        raise UnsupportedError(
            f"scale_bema cannot place {name} in the whole model: the sharded state dict of "
            f"its {type(layer).__name__} leaves it out, or holds a copy or a transposed view of it."
        )
