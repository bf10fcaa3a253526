"""Sharding the average under DDP, where every rank has the whole model (`shard_state=True`)."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from scale_bema.engines.torch.base import Part
from scale_bema.sharding.shard import Shard


class RowPartitioner:
    """Gives each rank of `group` an equal range of all elements, rounded to whole rows.

    Rows can be sliced from a tensor in any memory format, which a flat range cannot.
    """

    def __init__(self, group: dist.ProcessGroup, first_rank: int) -> None:
        self._group = group
        self._owned = first_rank in dist.get_process_group_ranks(group)
        self._parts: list[tuple[int, torch.Tensor, slice | None]] = []

    def partition(self, parameters: Mapping[str, torch.Tensor]) -> list[Part]:
        """Divide `parameters`, and return this rank's parts."""
        per_rank = -(-sum(p.numel() for p in parameters.values()) // self._group.size()) or 1
        held, start = [], 0
        for key, parameter in parameters.items():
            shape = tuple(parameter.shape)
            for rank, rows in self._split_rows(parameter, start, per_rank):
                self._parts.append((rank, parameter, rows))
                if rank != self._group.rank():
                    continue
                shard = Shard.whole(key, shape, owned=self._owned)
                if rows is not None:
                    offset, size = (rows.start, *shard.offset[1:]), (rows.stop - rows.start,)
                    shard = Shard(key, shape, offset, size + shape[1:], owned=self._owned)
                held.append(Part([shard], parameter, rows))
            start += parameter.numel()
        return held

    def _split_rows(
        self, parameter: torch.Tensor, start: int, per_rank: int
    ) -> list[tuple[int, slice | None]]:
        """Each row goes to the rank whose range has the row's first element."""
        first = min(start // per_rank, self._group.size() - 1)
        if parameter.numel() <= 1:
            return [(first, None)]
        count, width = len(parameter), parameter.numel() // len(parameter)
        parts: list[tuple[int, slice | None]] = []
        row = 0
        while row < count:
            rank = (start + row * width) // per_rank
            stop = min(count, -(-((rank + 1) * per_rank - start) // width))
            parts.append((rank, slice(row, stop)))
            row = stop
        return parts if len(parts) > 1 else [(first, None)]

    def broadcast(self) -> None:
        """Send each rank's rows to the others."""
        for rank, parameter, rows in self._parts:
            part = parameter.data if rows is None else parameter.data[rows]
            dense = part.contiguous()
            dist.broadcast(dense, group=self._group, group_src=rank)
            if dense is not part:
                part.copy_(dense)
