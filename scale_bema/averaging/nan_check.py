"""Noticing diverged weights without a second pass over them, and without waiting for a GPU."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from scale_bema.averaging.host_copy import HostCopy
from scale_bema.sharding.shard import Shard

# NaN reaches nearly all weights within a step, so a sample protects the average. Reads and saves
# check every element.
_TENSORS = 8
_ELEMENTS = 256


class _Sample(NamedTuple):
    values: HostCopy
    """Every `stride`-th element of a master."""
    stride: int
    shards: Sequence[Shard]

    def is_finite(self) -> bool:
        """Padding does not count: an engine may leave it uninitialised."""
        [values] = self.values.result()
        if math.isfinite(values.sum(dtype=torch.float32)):
            return True
        bad = values.isfinite().logical_not().nonzero().flatten() * self.stride
        return not any(
            s.start <= at < s.start + s.numel for at in bad.tolist() for s in self.shards
        )


class NaNCheck:
    def __init__(self) -> None:
        self._pending: deque[tuple[int, _Sample]] = deque()

    @torch.no_grad()
    def sample(
        self, masters: Sequence[torch.Tensor], shards: Sequence[Sequence[Shard]], step: int
    ) -> bool:
        """False if a master on the host is not finite. `poll_failure` has a GPU's result later."""
        some = slice(None, None, 1 + len(masters) // _TENSORS)
        for master, own in zip(masters[some], shards[some], strict=True):
            if not master.is_contiguous():
                continue
            stride = 1 + master.numel() // _ELEMENTS
            sample = _Sample(HostCopy([master.view(-1)[::stride]]), stride, own)
            if not master.is_cpu:
                self._pending.append((step, sample))
            elif not sample.is_finite():
                return False
        return True

    def poll_failure(self) -> int | None:
        """The step of a sample that has come back from an accelerator and is not finite."""
        while self._pending and self._pending[0][1].values.has_arrived():
            step, sample = self._pending.popleft()
            if not sample.is_finite():
                self._pending.clear()
                return step
        return None
