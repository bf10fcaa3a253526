"""Reading and writing ZeRO-3's partitions, of which DeepSpeed may hold other copies.

A rank owns one slice of each parameter, `ds_tensor`, in memory or in a file on NVMe. It may also
have the whole parameter: inside `deepspeed.zero.GatheredParameters`, or because DeepSpeed has kept
it for its next use. A write to the slice must reach those copies too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch.utils.weak import WeakIdKeyDictionary

_BUCKET_ELEMENTS = 1 << 22
"""About how many elements one all-gather of small parameters brings."""

_mappings = WeakIdKeyDictionary()
"""Each partition's mapped file. A swap compares addresses, so a file must keep its mapping."""


def local_partition(parameter: Any) -> torch.Tensor:
    """This rank's slice of the parameter. Call `Gathered.release` before writing to it."""
    if not _on_nvme(parameter):
        return parameter.ds_tensor
    # A step updates a partition that is in one of DeepSpeed's buffers there, and not in its file.
    if parameter.ds_tensor.status == PartitionedParamStatus.AVAILABLE:
        return _mapped(parameter).copy_(parameter.ds_tensor)
    return _mapped(parameter)


class Gathered:
    """Keeps the parameters that are whole now in step with a write to the partitions.

    Call `release` before the write and `regather` after it, on all ranks. Not every release of
    DeepSpeed tells who gathered a parameter, so all of them are whole again afterwards. Those in
    `written` get their new values in place, so that views of them stay valid and no second copy of
    the model is needed. With `keep_edits`, the user's edits are saved for `restore_edits`.
    """

    def __init__(self, engine: Any, written: Iterable[Any], *, keep_edits: bool = False) -> None:
        self._optimizer, self._written = engine.optimizer, set(written)
        self._parameters = [p for p in engine.module.parameters() if hasattr(p, "ds_id")]
        self._whole = [p for p in self._parameters if _is_whole(p)]
        self._tensors = {}  # the whole tensors that get their new values in place
        for parameter in self._whole:
            # On one CPU rank it may be a view of an I/O buffer, which the next parameter reuses.
            if _on_nvme(parameter) and parameter.data_ptr() == parameter.ds_tensor.data_ptr():
                parameter.data = parameter.data.clone()
            if parameter in self._written or _on_nvme(parameter):
                self._tensors[parameter] = parameter.data
        # A model may have thousands of small parameters, and DeepSpeed takes 0.1 ms to release or
        # gather each. So these are never released, and get their values in a few all-gathers.
        self._small = {
            parameter: tensor
            for parameter, tensor in self._tensors.items()
            if parameter.ds_persist and parameter.requires_grad and not _on_nvme(parameter)
        }
        # None until the first `release` has looked for edits.
        self._edits: dict[Any, torch.Tensor] | None = None if keep_edits else {}

    def release(self) -> None:
        """Before a write: drop every copy of the partitions that would outlive it."""
        # `empty_partition_cache` releases everything, so those that are not written are put back.
        kept = {p: p.data for p in self._whole if p not in self._tensors and _is_whole(p)}
        for parameter in filter(_is_whole, self._small):
            parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE  # so that DeepSpeed passes it over
        if any(p.ds_status != ZeroParamStatus.NOT_AVAILABLE for p in self._parameters):
            self._optimizer.empty_partition_cache()
        _empty_nvme_buffers(self._parameters)
        if self._edits is None:
            self._edits = {p: t.clone() for p, t in self._tensors.items() if _may_differ(p, t)}
        for parameter, tensor in (kept | self._small).items():
            parameter.data, parameter.ds_status = tensor, ZeroParamStatus.AVAILABLE
        for parameter in self._written:  # last, since each release refills hpZ's secondary copy
            parameter.ds_secondary_tensor = None

    def regather(self) -> None:
        """After a write. Small parameters are whole between steps, and some models rely on that."""
        get_accelerator().synchronize()  # the all-gather stream would not wait for the writes
        for bucket in _buckets(self._small):
            _gather_into(bucket)
        for parameter in [*self._whole, *(p for p in self._parameters if p.ds_persist)]:
            if not _is_whole(parameter):
                parameter.all_gather()
                if parameter in self._tensors:
                    parameter.data = self._tensors[parameter].copy_(parameter.data)

    def restore_edits(self) -> None:
        """Put back what the user had written. It reaches the partitions when the gather ends."""
        for parameter, edited in (self._edits or {}).items():
            self._tensors[parameter].copy_(edited)


def _buckets(tensors: Mapping[Any, torch.Tensor]) -> Iterator[dict[Any, torch.Tensor]]:
    """Parameters that one all-gather can serve, with their whole tensors."""
    buckets: dict[object, dict[Any, torch.Tensor]] = defaultdict(dict)
    elements = 0
    for parameter, tensor in tensors.items():
        kind = parameter.ds_process_group, parameter.ds_tensor.dtype, parameter.ds_tensor.device
        buckets[kind, elements // _BUCKET_ELEMENTS][parameter] = tensor
        elements += parameter.ds_numel
    return iter(buckets.values())


def _gather_into(bucket: Mapping[Any, torch.Tensor]) -> None:
    """Fill each whole tensor from the partitions of all ranks, with one all-gather."""
    first, device = next(iter(bucket)), get_accelerator().current_device_name()
    partitions = [parameter.ds_tensor for parameter in bucket]
    own = torch.cat(partitions).to(device)
    everyone = own.new_empty(dist.get_world_size(first.ds_process_group), len(own))
    dist.all_gather_into_tensor(everyone.view(-1), own, group=first.ds_process_group)
    # A row has one rank's partitions end to end, so a parameter is a range of columns.
    padded = everyone.split([*map(len, partitions)], dim=1)
    for tensor, values in zip(bucket.values(), padded, strict=True):
        tensor.view(-1).copy_(values.flatten()[: tensor.numel()])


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


def _on_nvme(parameter: Any) -> bool:
    """Whether the partition is kept in a file. Small ones stay in memory under any setting."""
    return parameter.ds_tensor.final_location == "nvme"


def _empty_nvme_buffers(parameters: Iterable[Any]) -> None:
    """Send prefetched partitions back to their files, so that no copy outlives a write."""
    for parameter in filter(_on_nvme, parameters):
        parameter.nvme_swapper.synchronize_reads()
        if parameter.ds_tensor.status == PartitionedParamStatus.AVAILABLE:
            parameter.nvme_swapper.swap_out_and_release([parameter])


def _mapped(parameter: Any) -> torch.Tensor:
    """The partition's file as a tensor. The file holds its bytes and nothing before them.

    This takes no memory but the page cache, which Linux keeps in step with DeepSpeed's direct I/O.
    """
    stored = parameter.ds_tensor
    path = Path(parameter.nvme_swapper.get_path(parameter, must_exist=True))
    inode = path.stat().st_ino  # another engine with the same `nvme_path` deletes the files
    if stored not in _mappings or _mappings[stored][0] != inode:
        mapping = torch.from_file(str(path), shared=True, size=stored.ds_numel, dtype=stored.dtype)
        _mappings[stored] = inode, mapping
    return _mappings[stored][1]
