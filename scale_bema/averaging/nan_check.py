"""Noticing diverged weights without a second pass over them, and without waiting for a GPU."""

from collections import deque
from collections.abc import Sequence

import torch

# NaN reaches nearly all weights within a step, so a sample protects the average. Reads and saves
# check every element.
_TENSORS = 8
_ELEMENTS = 256


class NaNCheck:
    def __init__(self) -> None:
        self._pending: deque[tuple[int, torch.Tensor, torch.Event]] = deque()

    @torch.no_grad()
    def sample(self, masters: Sequence[torch.Tensor], step: int) -> bool:
        """False if a master on the host is not finite. `poll_failure` has a GPU's result later."""
        for master in masters[:: 1 + len(masters) // _TENSORS]:
            if not master.is_contiguous():
                continue
            total = master.view(-1)[:: 1 + master.numel() // _ELEMENTS].sum(dtype=torch.float32)
            if total.is_cuda:
                host_total = total.to("cpu", non_blocking=True)
                copied = torch.accelerator.current_stream(total.device).record_event()
                self._pending.append((step, host_total, copied))
            elif not total.isfinite():
                return False
        return True

    def poll_failure(self) -> int | None:
        """The step of a sample that has come back from an accelerator and is not finite."""
        while self._pending and self._pending[0][2].query():
            step, host_total, _ = self._pending.popleft()
            if not host_total.isfinite():
                self._pending.clear()
                return step
        return None
