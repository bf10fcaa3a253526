"""Noticing diverged weights without a second pass over them, and without waiting for a GPU."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from scale_bema.sharding.shard import Shard

# NaN reaches nearly all weights within a step, so a sample protects the average. Reads and saves
# check every element.
_TENSORS = 8
_ELEMENTS = 256


class _Sample(NamedTuple):
    values: torch.Tensor
    """Every `stride`-th element of a master, on the host."""
    stride: int
    shards: Sequence[Shard]

    def is_finite(self) -> bool:
        """Padding does not count: an engine may leave it uninitialised."""
        if math.isfinite(self.values.sum(dtype=torch.float32)):
            return True
        bad = self.values.isfinite().logical_not().nonzero().flatten() * self.stride
        return not any(
            s.start <= at < s.start + s.numel for at in bad.tolist() for s in self.shards
        )


class NaNCheck:
    def __init__(self) -> None:
        self._pending: deque[tuple[int, _Sample, torch.Event]] = deque()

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
            values = master.view(-1)[::stride]
            if values.is_cuda:
                sample = _Sample(values.to("cpu", non_blocking=True), stride, own)
                copied = torch.accelerator.current_stream(values.device).record_event()
                self._pending.append((step, sample, copied))
            elif not _Sample(values, stride, own).is_finite():
                return False
        return True

    def poll_failure(self) -> int | None:
        """The step of a sample that has come back from an accelerator and is not finite."""
        while self._pending and self._pending[0][2].query():
            step, sample, _ = self._pending.popleft()
            if not sample.is_finite():
                self._pending.clear()
                return step
        return None
