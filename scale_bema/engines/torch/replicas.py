"""Dealing the rows of replicated parameters out to DDP's ranks, and bringing them together."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from scale_bema.sharding.shard import Shard

Held = tuple[Shard, torch.Tensor, slice | None]
"""A shard, its parameter, and the parameter's rows that it covers unless it covers all."""


class Replicas:
    """Gives each rank of `group` an equal run of all elements, rounded to whole rows.

    Rows can be sliced from a tensor in any memory format, which a flat range cannot.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._owned = 0 in dist.get_process_group_ranks(group)
        self._parts: list[tuple[int, torch.Tensor, slice | None]] = []

    def deal(self, parameters: Mapping[str, torch.Tensor]) -> list[Held]:
        """Divide `parameters`, and return this rank's share."""
        share = -(-sum(p.numel() for p in parameters.values()) // self._group.size()) or 1
        held, before = [], 0
        for key, parameter in parameters.items():
            shape = tuple(parameter.shape)
            for rank, rows in self._rows(parameter, before, share):
                self._parts.append((rank, parameter, rows))
                if rank != self._group.rank():
                    continue
                shard = Shard.whole(key, shape, owned=self._owned)
                if rows is not None:
                    offset, size = (rows.start, *shard.offset[1:]), (rows.stop - rows.start,)
                    shard = Shard(key, shape, offset, size + shape[1:], owned=self._owned)
                held.append((shard, parameter, rows))
            before += parameter.numel()
        return held

    def _rows(
        self, parameter: torch.Tensor, before: int, share: int
    ) -> list[tuple[int, slice | None]]:
        """Each row goes to the rank whose run has the row's first element."""
        first = min(before // share, self._group.size() - 1)
        if parameter.numel() <= 1:
            return [(first, None)]
        count, width = len(parameter), parameter.numel() // len(parameter)
        parts: list[tuple[int, slice | None]] = []
        row = 0
        while row < count:
            rank = (before + row * width) // share
            stop = min(count, -(-((rank + 1) * share - before) // width))
            parts.append((rank, slice(row, stop)))
            row = stop
        return parts if len(parts) > 1 else [(first, None)]

    def broadcast(self) -> None:
        """Send each rank's share to the others."""
        for rank, parameter, rows in self._parts:
            part = parameter.data if rows is None else parameter.data[rows]
            dense = part.contiguous()
            dist.broadcast(dense, group=self._group, group_src=rank)
            if dense is not part:
                part.copy_(dense)
