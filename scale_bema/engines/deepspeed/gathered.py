"""Writing to ZeRO-3's partitions while some parameters are gathered whole.

A parameter is whole inside `deepspeed.zero.GatheredParameters`, or because DeepSpeed has kept it
for its next use. Not every release tells the two apart, so both stay whole.
"""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from scale_bema.engines.deepspeed import nvme


class Gathered:
    """The parameters that are whole now. They are the same on all ranks.

    Those in `written` get their new values in place, so that views of them stay valid and no
    second copy of the model is needed.
    """

    def __init__(self, engine: Any, written: Iterable[Any], *, keep_edits: bool = False) -> None:
        self._optimizer, self._written = engine.optimizer, set(written)
        self._parameters = [p for p in engine.module.parameters() if hasattr(p, "ds_id")]
        self._whole = [p for p in self._parameters if _is_whole(p)]
        self._tensors = {}
        for parameter in self._whole:
            # On one CPU rank it may be a view of an I/O buffer, which the next parameter reuses.
            if nvme.holds(parameter) and parameter.data_ptr() == parameter.ds_tensor.data_ptr():
                parameter.data = parameter.data.clone()
            if parameter in self._written or nvme.holds(parameter):
                self._tensors[parameter] = parameter.data
        self._edits: dict[Any, torch.Tensor] | None = None if keep_edits else {}

    def release(self) -> None:
        """Before a write: drop every copy of the partitions that would outlive it."""
        kept = {p: p.data for p in self._whole if p not in self._tensors and _is_whole(p)}
        self._optimizer.empty_partition_cache()
        nvme.empty_buffers(self._parameters)
        if self._edits is None:
            self._edits = {p: t.clone() for p, t in self._tensors.items() if _may_differ(p, t)}
        for parameter, tensor in kept.items():
            parameter.data, parameter.ds_status = tensor, ZeroParamStatus.AVAILABLE
        for parameter in self._written:  # last, since each release refills hpZ's secondary copy
            parameter.ds_secondary_tensor = None

    def regather(self) -> None:
        """After a write. Small parameters are whole between steps, and some models rely on that."""
        get_accelerator().synchronize()  # the all-gather stream would not wait for the writes
        for parameter in [*self._whole, *(p for p in self._parameters if p.ds_persist)]:
            if not _is_whole(parameter):
                parameter.all_gather()
                if parameter in self._tensors:
                    parameter.data = self._tensors[parameter].copy_(parameter.data)

    def restore_edits(self) -> None:
        """Put back what the user had written. It reaches the partitions when the gather ends."""
        for parameter, edited in (self._edits or {}).items():
            self._tensors[parameter].copy_(edited)


def _is_whole(parameter: Any) -> bool:
    return parameter.ds_status == ZeroParamStatus.AVAILABLE


def _may_differ(parameter: Any, whole: torch.Tensor) -> bool:
    """Whether `whole` may hold an edit that the partitions lack. Gathers the released parameter."""
    if parameter.ds_persist:  # so small that it is cheaper to copy than to compare
        return True
    parameter.all_gather()
    same = torch.equal(parameter.data.to(whole.device), whole)
    parameter.partition()
    return not same
