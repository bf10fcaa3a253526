"""Whole tensors that are read on demand, from files or from the ranks that hold their pieces.

Such a read may be a collective, so all ranks make the same reads in the same order. A rank that
only sends gets a meta tensor back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.names import plain_name
from scale_bema.sharding.shard import LazyShard, Region, Shard, TensorSpec

Tensors = dict[str, LazyShard]
"""By name. Each covers its whole tensor."""


def gathered(pieces: Iterable[LazyShard], action: str, *, to_all_ranks: bool = False) -> Tensors:
    """The tensors that all ranks' owned `pieces` make up, for rank 0 or for all. A collective."""
    mine: dict[str, list[LazyShard]] = defaultdict(list)
    for piece in pieces:
        if piece.shard.owned:
            mine[piece.shard.key].append(piece)

    def read(key: str, spec: TensorSpec, region: Region) -> torch.Tensor:
        corner, size = (part.start for part in region), (part.stop - part.start for part in region)
        box = Shard(key, spec.shape, tuple(corner), tuple(size))
        with ranks.raise_on_all_ranks(CheckpointError, action):
            buffer, values = assembly.reduce_buffer(box, spec.dtype, mine.get(key, ()))
        if ranks.world_size() > 1 and to_all_ranks:
            dist.all_reduce(buffer, group=ranks.group())
        elif ranks.world_size() > 1:  # unlike a gather, it needs no link from rank 0 to every rank
            dist.reduce(buffer, group=ranks.group(), group_dst=0)
        return values if to_all_ranks or ranks.rank() == 0 else values.to("meta")

    specs = assembly.global_specs(piece for some in mine.values() for piece in some)
    return {
        plain_name(key): lazy(plain_name(key), spec, partial(read, key, spec))
        for key, spec in specs.items()
    }


def lazy(key: str, spec: TensorSpec, read: Callable[[Region], torch.Tensor]) -> LazyShard:
    return LazyShard(Shard.whole(key, spec.shape), spec.dtype, read)


def placeholders(specs: Mapping[str, TensorSpec]) -> Tensors:
    """Tensors without values, to find out what a conversion makes of their names."""
    stand_ins = metas(specs).items()
    return {plain_name(key): LazyShard.of(Shard.whole(key, t.shape), t) for key, t in stand_ins}


def spec_of(tensor: LazyShard) -> TensorSpec:
    return TensorSpec(tensor.shard.shape, tensor.dtype)


def blocks(tensor: LazyShard) -> list[Region]:
    """Runs of rows that cover the tensor. An empty tensor has none."""
    return [
        tuple(slice(start, start + n) for start, n in zip(block.offset, block.size, strict=True))
        for block in tensor_file.blocks(tensor.shard, tensor.dtype)
    ]


def read_whole(tensor: LazyShard) -> torch.Tensor:
    """The values in memory of their own. Reading by blocks keeps the temporaries small."""
    whole = None
    for region in blocks(tensor):
        block = tensor.read(region)
        if whole is None:
            whole = block.new_empty(tensor.shard.shape, dtype=tensor.dtype)
        whole[region] = block
    return torch.empty(tensor.shard.shape, dtype=tensor.dtype) if whole is None else whole


class Derivations:
    """Tensors that are computed from whole others. Only the last computation's results are kept."""

    def __init__(self) -> None:
        self._last: tuple[object, Mapping[str, torch.Tensor]] | None = None

    def add(
        self,
        inputs: Tensors,
        compute: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]],
        outputs: Mapping[str, TensorSpec],
    ) -> Tensors:
        def read(name: str, region: Region) -> torch.Tensor:
            if self._last is None or self._last[0] is not compute:
                self._last = None  # frees the results before the next inputs arrive
                values = {key: read_whole(tensor) for key, tensor in inputs.items()}
                with ranks.raise_on_all_ranks(action=f"Computing {name}"), torch.no_grad():
                    sends_only = any(value.is_meta for value in values.values())
                    self._last = compute, metas(outputs) if sends_only else compute(values)
            return self._last[1][name][region]

        return {name: lazy(name, spec, partial(read, name)) for name, spec in outputs.items()}


def metas(specs: Mapping[str, TensorSpec]) -> dict[str, torch.Tensor]:
    return {key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in specs.items()}


def live_spec(tensor: torch.Tensor) -> TensorSpec:
    """The whole of a model's own tensor, whose shape ZeRO-3 keeps in `ds_shape`."""
    return TensorSpec(tuple(getattr(tensor, "ds_shape", tensor.shape)), tensor.dtype)


def aliases(tensors: Mapping[str, object]) -> list[Sequence[str]]:
    """The names of each tensor: several if it is tied."""
    names = defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    return [*names.values()]
