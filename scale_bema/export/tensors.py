"""Whole tensors that are read on demand, from files or from the ranks that hold their pieces.

Such a read may involve other ranks, so a tensor is read once, from its first block to its last.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from scale_bema.checkpoint import tensor_file
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.names import plain_name
from scale_bema.sharding.shard import LazyShard, Region, Shard, TensorSpec

Tensors = dict[str, LazyShard]
"""Lazy tensors by name. Each shard covers its whole tensor."""


def lazy(key: str, spec: TensorSpec, read: Callable[[Region], torch.Tensor]) -> LazyShard:
    return LazyShard(Shard.whole(key, spec.shape), spec.dtype, read)


def from_reader(
    read: Callable[[str, Region], torch.Tensor], specs: Mapping[str, TensorSpec]
) -> Tensors:
    """Lazy tensors whose values come from `read(key, region)`, named without wrapper prefixes."""
    return {plain_name(k): lazy(plain_name(k), spec, partial(read, k)) for k, spec in specs.items()}


def all_gathered(pieces: Iterable[LazyShard], action: str) -> Tensors:
    """Join all ranks' owned `pieces` into tensors. This call and each read are collectives."""
    gather = assembly.Gather(pieces, action)
    return from_reader(gather.read, gather.specs)


def spec_of(tensor: LazyShard) -> TensorSpec:
    return TensorSpec(tensor.shard.shape, tensor.dtype)


def specs_of(tensors: Tensors) -> dict[str, TensorSpec]:
    return {name: spec_of(tensor) for name, tensor in tensors.items()}


def live_spec(tensor: torch.Tensor) -> TensorSpec:
    """The spec of a model's tensor. ZeRO-3 empties parameters, and keeps their `ds_shape`."""
    return TensorSpec(tuple(getattr(tensor, "ds_shape", tensor.shape)), tensor.dtype)


def metas(specs: Mapping[str, TensorSpec]) -> dict[str, torch.Tensor]:
    return {key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in specs.items()}


def placeholders(specs: Mapping[str, TensorSpec]) -> Tensors:
    """Tensors without values, to find out what a conversion makes of their names."""
    stand_ins = metas(specs).items()
    return {plain_name(key): LazyShard.of(Shard.whole(key, t.shape), t) for key, t in stand_ins}


def placeholders_of(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """The `placeholders` of a model's own tensors."""
    return placeholders({key: live_spec(tensor) for key, tensor in tensors.items()})


def aliases(tensors: Mapping[str, object]) -> list[Sequence[str]]:
    """The names of each tensor: several if it is tied."""
    names = defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    return [*names.values()]


def blocks(tensor: LazyShard) -> list[Region]:
    """Runs of rows that cover the tensor. An empty tensor has none."""
    return [
        tuple(slice(start, start + n) for start, n in zip(block.offset, block.size, strict=True))
        for block in tensor_file.blocks(tensor.shard, tensor.dtype)
    ]


def read_whole(tensor: LazyShard) -> torch.Tensor:
    """Read all values into a new tensor, block by block to keep the temporaries small."""
    whole = None
    for region in blocks(tensor):
        block = tensor.read(region)
        if whole is None:
            whole = block.new_empty(tensor.shard.shape, dtype=tensor.dtype)
        whole[region] = block
    return torch.empty(tensor.shard.shape, dtype=tensor.dtype) if whole is None else whole


def first_row(tensor: LazyShard) -> torch.Tensor:
    """The first row along the last dimension, in fp32. A vector is its own first row."""
    *outer, width = tensor.shard.shape or (None,)
    rows = tuple(slice(0, min(n, 1)) for n in outer)
    return tensor.read(rows if width is None else (*rows, slice(0, width))).flatten().float()


class Derivations:
    """Lazy tensors that are computed from whole inputs. Results are cached until fully read."""

    MAX_KEPT = 3
    """How many computations are cached at once, since their results can alternate in a file."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Mapping[str, torch.Tensor]] = {}

    def add(
        self,
        inputs: Tensors,
        compute: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]],
        outputs: Mapping[str, TensorSpec],
    ) -> Tensors:
        """The `outputs` of `compute(inputs)`, which runs when the first of them is read."""
        unread: dict[str, int] = {}  # for each output, how many elements are still to be read

        def read(name: str, region: Region) -> torch.Tensor:
            if compute not in self._kept:
                if len(self._kept) == self.MAX_KEPT:
                    del self._kept[next(iter(self._kept))]
                values = {key: read_whole(tensor) for key, tensor in inputs.items()}
                with ranks.raise_on_all_ranks(action=f"Computing {name}"), torch.no_grad():
                    self._kept[compute] = compute(values)
                unread.update({key: math.prod(spec.shape) for key, spec in outputs.items()})
            block = self._kept[compute][name][region]
            unread[name] -= block.numel()
            if unread[name] <= 0 and max(unread.values()) <= 0:
                del self._kept[compute]
            return block

        needs = computations(inputs.values()) | {compute}
        return {
            name: lazy(name, spec, DerivedRead(partial(read, name), needs))
            for name, spec in outputs.items()
        }


@dataclass(frozen=True)
class DerivedRead:
    """The `read` of a computed tensor. It names its computations, which other tensors may share."""

    read: Callable[[Region], torch.Tensor]
    computations: frozenset[Hashable]

    def __call__(self, region: Region) -> torch.Tensor:
        return self.read(region)


def computations(tensors: Iterable[LazyShard]) -> frozenset[Hashable]:
    """The computations that reading `tensors` runs."""
    reads = (tensor.read for tensor in tensors)
    return frozenset().union(*(r.computations for r in reads if isinstance(r, DerivedRead)))


def connected_groups(needs: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Group the names so that any two with a common need are together. A union-find."""
    leaders = {name: name for name in needs}

    def leader(name: str) -> str:
        while leaders[name] != name:
            name = leaders[name]
        return name

    first_to_need: dict[Hashable, str] = {}
    for name, some in needs.items():
        for need in some:
            leaders[leader(name)] = leader(first_to_need.setdefault(need, name))
    groups = defaultdict(list)
    for name in needs:
        groups[leader(name)].append(name)
    return list(groups.values())
