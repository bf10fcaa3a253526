"""A ZeRO-3 parameter's partition as a tensor, even while DeepSpeed has it on NVMe.

A swap file holds the partition's bytes and nothing before them, so it can be mapped into memory.
That takes no host memory but the page cache, which Linux keeps in step with DeepSpeed's direct I/O.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from torch.utils.weak import WeakIdKeyDictionary

_mappings = WeakIdKeyDictionary()
"""Kept, because a swap tells by the address that a master is also the working weight."""


def holds(parameter: Any) -> bool:
    """Whether the partition's home is a file. Small ones stay in memory under any setting."""
    return parameter.ds_tensor.final_location == "nvme"


def partition(parameter: Any) -> torch.Tensor:
    """This rank's slice of the parameter. Call `empty_buffers` before writing to it."""
    if not holds(parameter):
        return parameter.ds_tensor
    # A step updates a partition that is in one of DeepSpeed's buffers there, and not in its file.
    if parameter.ds_tensor.status == PartitionedParamStatus.AVAILABLE:
        return _mapped(parameter).copy_(parameter.ds_tensor)
    return _mapped(parameter)


def empty_buffers(parameters: Iterable[Any]) -> None:
    """Send prefetched partitions back to their files, so that no copy outlives a write."""
    for parameter in filter(holds, parameters):
        parameter.nvme_swapper.synchronize_reads()
        if parameter.ds_tensor.status == PartitionedParamStatus.AVAILABLE:
            parameter.nvme_swapper.swap_out_and_release([parameter])


def _mapped(parameter: Any) -> torch.Tensor:
    stored = parameter.ds_tensor
    path = Path(parameter.nvme_swapper.get_path(parameter, must_exist=True))
    inode = path.stat().st_ino  # another engine with the same `nvme_path` deletes the files
    if stored not in _mappings or _mappings[stored][0] != inode:
        mapping = torch.from_file(str(path), shared=True, size=stored.ds_numel, dtype=stored.dtype)
        _mappings[stored] = inode, mapping
    return _mappings[stored][1]
