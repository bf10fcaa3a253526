"""Looking at a few values of a device without making the host wait for it."""

from collections.abc import Sequence
from typing import Any

import torch


class HostCopy:
    """Small tensors on their way to the host. Those that are there already are not copied."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        if devices:
            tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._tensors = list(tensors)
        self._events = [torch.accelerator.current_stream(d).record_event() for d in devices]

    def __getstate__(self) -> dict[str, Any]:
        """An event cannot be copied."""
        return {"_tensors": self.result(), "_events": []}

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> list[torch.Tensor]:
        """Waits for the copy, but not for what the device was given after it."""
        for event in self._events:
            event.synchronize()
        return self._tensors
