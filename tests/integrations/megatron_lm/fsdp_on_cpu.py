"""What Megatron-FSDP needs on a CPU, beyond the patches for `pretrain`."""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from scale_bema.engines.megatron import cpu


def prepare():
    from megatron.core import parallel_state
    from megatron.core.distributed.fsdp import mcore_adapter_v1
    from megatron.core.distributed.fsdp.src.megatron_fsdp import (
        megatron_fsdp,
        param_and_grad_buffer,
    )

    # Only einops is wanted from the folder that `make test-megatron` has put it in.
    sys.path.append(str(Path(sys.prefix, "transformer_engine")))
    import einops

    sys.path.pop()
    mcore_adapter_v1.einops, mcore_adapter_v1.HAVE_EINOPS = einops, True
    mcore_adapter_v1.torch = megatron_fsdp.torch = cpu._CpuOnlyTorch()
    parallel_state.get_nccl_options = lambda *args, **kwargs: None
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = staticmethod(
        lambda group, device_type, **options: from_group(group, "cpu", **options)
    )
    param_and_grad_buffer._coalescing_manager = _one_by_one
    register_optimizer_step_pre_hook(_step_empty_shards)


def _step_empty_shards(optimizer, args, kwargs):
    """Megatron's save hangs unless all ranks have state for each parameter.

    Transformer Engine's Adam makes it. torch's skips an empty shard, which has no gradient.
    """
    if not isinstance(optimizer, torch.optim.Adam):
        return
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if isinstance(parameter, DTensor) and not parameter.to_local().numel():
            parameter.grad = torch.zeros_like(parameter)


@contextmanager
def _one_by_one(*args, **kwargs):
    """Stands for NCCL's coalescing. As on a GPU, a gather is pending until it is waited for."""
    gather, pending = torch.distributed.all_gather_into_tensor, []

    def start(*args, **kwargs):
        pending.append(gather(*args, **kwargs))
        return pending[-1]

    def wait():
        while pending:
            pending.pop().wait()

    with patch.object(torch.distributed, "all_gather_into_tensor", start):
        yield SimpleNamespace(wait=wait)
