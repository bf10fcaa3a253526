"""Putting shards together: which tensors they make up, and the values of any box in them."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist

from scale_bema.errors import CheckpointError, InputError, NonFiniteError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import DirectRead, LazyShard, Region, Shard, TensorSpec


def global_specs(pieces: Iterable[LazyShard]) -> dict[str, TensorSpec]:
    """The whole tensors that all ranks' owned `pieces` make up. A collective."""
    mine: Counter[tuple[str, TensorSpec]] = Counter()
    for shard, dtype, _ in pieces:
        if shard.owned:
            mine[shard.key, TensorSpec(shard.shape, dtype)] += shard.numel
    counts = ranks.reduce_dict(mine, operator.add)  # empty on all ranks but rank 0
    with ranks.raise_on_all_ranks():
        specs = complete_specs(counts)
    return ranks.broadcast_object(specs)


def complete_specs(counts: Mapping[tuple[str, TensorSpec], int]) -> dict[str, TensorSpec]:
    """The specs by name, given how many elements of each tensor the ranks own.

    Raises unless that is all of them: a mistake in an engine's mapping must not become a file with
    holes.
    """
    specs: dict[str, TensorSpec] = {}
    for (key, spec), count in counts.items():
        if specs.setdefault(key, spec) != spec or count != math.prod(spec.shape):
            raise UnsupportedError(
                f"The ranks hold {count} elements of {key}, whose shape is {spec.shape}: it is "
                f"split in a way that scale_bema cannot map, or the ranks run different models."
            )
    return specs


def fill(box: Shard, out: torch.Tensor, pieces: Iterable[LazyShard]) -> None:
    """Copy to `out`, which has the size of `box`, what `pieces` of the same tensor hold of it."""
    for piece in pieces:
        if not (common := box.overlap(piece.shard)):
            continue
        if isinstance(piece.read, DirectRead):
            piece.read.into(common[1], out[common[0]])
        else:
            out[common[0]] = piece.read(common[1])


def owned_pieces(
    pieces: Iterable[LazyShard],
) -> tuple[dict[str, list[LazyShard]], dict[str, TensorSpec]]:
    """This rank's owned pieces by key, and the tensors that all ranks' make up. A collective."""
    owned = [piece for piece in pieces if piece.shard.owned]
    by_key: dict[str, list[LazyShard]] = {}
    for piece in owned:
        by_key.setdefault(piece.shard.key, []).append(piece)
    return by_key, global_specs(owned)


class Gather:
    """Gives every rank boxes of the whole tensors that all ranks' owned pieces make up.

    Creating it and each `read` are collectives. For a few readers that want different boxes, such
    as the writers of an export, `Exchange` sends less.
    """

    def __init__(self, pieces: Iterable[LazyShard], action: str) -> None:
        """`action` introduces the message of an error in reading a piece."""
        self._mine, self.specs = owned_pieces(pieces)
        self._action = action

    def read(self, key: str, region: Region) -> torch.Tensor:
        """A box of the whole tensor `key`, on the device of collectives."""
        shape, dtype = self.specs[key]
        box = Shard.whole(key, shape).part(region)
        # Each element has one owner and the other ranks add zeros, so a sum of the bits as int64
        # is exact for any dtype.
        with ranks.raise_on_all_ranks(CheckpointError, self._action):
            length = math.ceil(box.numel * dtype.itemsize / 8)
            words = torch.zeros(length, dtype=torch.int64, device=ranks.collective_device())
            values = words.view(dtype)[: box.numel].view(box.size)
            fill(box, values, self._mine.get(key, ()))
        if ranks.world_size() > 1:
            dist.all_reduce(words, group=ranks.group())
        return values


def finite(piece: LazyShard) -> LazyShard:
    """The same piece, whose reads raise if a value is not finite in the piece's dtype."""

    def read(region: tuple[slice, ...]) -> torch.Tensor:
        values = piece.read(region).to(piece.dtype)
        # A sum is the quickest pass, but that of finite values can overflow.
        if not math.isfinite(values.sum().item()) and not values.isfinite().all():
            raise NonFiniteError(
                f"{piece.shard.key} holds NaN or infinity, so nothing was written. Training has "
                f"diverged: go back to a checkpoint from before that."
            )
        return values

    return piece._replace(read=read)


def cast(piece: LazyShard, dtype: torch.dtype) -> LazyShard:
    """The same piece in `dtype`, whose reads raise if a value is too large for it."""
    if dtype == piece.dtype:
        return piece
    key = piece.shard.key
    return LazyShard(piece.shard, dtype, lambda box: checked_cast(key, piece.read(box), dtype))


def checked_cast(key: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`values` in `dtype`. Raises if a finite one overflows; a mask's infinities may stay."""
    rounded = values.to(dtype)
    if rounded is not values and (overflowed := rounded.isinf() & values.isfinite()).any():
        raise InputError(
            f"{key} holds {values[overflowed][0]:.6g}, which overflows {dtype}. Choose a dtype "
            f"with a wider range, such as torch.bfloat16 or torch.float32."
        )
    return rounded
