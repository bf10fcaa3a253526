"""Following the working weights, under an optimizer whose masters cannot be mapped.

Each bucket is split over its data-parallel ranks as the distributed optimizer would split it. Under
`overlap_param_gather`, a rank's own slice is the only one that is fresh after a step.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from scale_bema.engines.megatron import buckets
from scale_bema.engines.megatron.optimizers import Master, Masters
from scale_bema.errors import UnsupportedError


class _Slice(NamedTuple):
    """The elements of a flattened parameter that one data-parallel rank follows."""

    rank: int
    parameter: nn.Parameter
    begin: int
    end: int

    def values(self) -> torch.Tensor:
        return self.parameter.detach().view(-1)[self.begin : self.end]


def as_masters(chunks: Sequence[Any], hidden_by: str) -> Masters:
    found = Masters(hidden_by=hidden_by)
    for chunk in chunks:
        if not hasattr(chunk, "expert_parallel_buffers"):  # no wrapper, so no group to split over
            trained = (p for p in chunk.parameters() if p.requires_grad)
            found.local += (Master(p, p.detach, p.detach) for p in trained)
            continue
        config = chunk.ddp_config
        owned = config.num_distributed_optimizer_instances == 1
        owned = owned or chunk.inter_dist_opt_group.rank() == 0
        for buffer in chunk.buffers + chunk.expert_parallel_buffers:
            group, slices = buffer.data_parallel_group, list(_slices(buffer))
            found.local += (
                Master(s.parameter, s.values, s.values, begin=s.begin, owned=owned)
                for s in slices
                if s.rank == group.rank()
            )
            if buckets.is_sharded(chunk.param_to_bucket_group[buffer.params[0]]):
                continue
            if config.overlap_param_gather:
                raise UnsupportedError(
                    f"Under {hidden_by} with overlap_param_gather, scale_bema cannot tell which "
                    f"rank has the new weights after a step. Turn overlap_param_gather off."
                )
            found.gathers.append(partial(_broadcast, slices, group))
    return found


def _slices(buffer: Any) -> Iterator[_Slice]:
    for parameter, (start, stop, index) in buffer.param_index_map.items():
        bucket = buffer.buckets[index]
        share = -(-bucket.grad_data.numel() // buffer.data_parallel_group.size())
        start, stop = start - bucket.offset, stop - bucket.offset
        for rank in range(start // share, -(-stop // share)):
            begin, end = max(start, rank * share), min(stop, (rank + 1) * share)
            yield _Slice(rank, parameter, begin - start, end - start)


def _broadcast(slices: Sequence[_Slice], group: dist.ProcessGroup) -> None:
    for each in slices:
        dist.broadcast(each.values().data, group=group, group_src=each.rank)
