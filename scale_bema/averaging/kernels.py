"""The arithmetic of an update and of a read, with temporaries no larger than a chunk."""

import math
from collections.abc import Iterator, Sequence

import torch

# On a CPU a chunk should stay in cache between the passes over it. On an accelerator it should
# outlast a kernel launch.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 24


@torch.no_grad()
def update(emas: Sequence[torch.Tensor], masters: Sequence[torch.Tensor], beta: float) -> None:
    """EMA ← EMA + β·(θ − EMA), in one pass."""
    alike_emas, alike_masters = [], []
    for ema, master in zip(emas, masters, strict=True):
        if master.dtype is ema.dtype and master.device == ema.device:
            alike_emas.append(ema)
            alike_masters.append(master)
        else:
            for ema_part, master_part in _chunks(ema, master):
                ema_part.lerp_(master_part.to(ema), beta)
    if alike_emas:
        torch._foreach_lerp_(alike_emas, alike_masters, beta)


@torch.no_grad()
def corrected(
    ema: torch.Tensor, theta: torch.Tensor, theta0: torch.Tensor, alpha: float
) -> torch.Tensor:
    """EMA + α·(θ − θ₀). At α = 0 it is the EMA itself, whatever θ holds."""
    if alpha == 0:
        return ema
    moved = theta.to(ema) - theta0
    return torch.add(ema, moved, alpha=alpha, out=moved)


@torch.no_grad()
def read_into(
    out: torch.Tensor, ema: torch.Tensor, theta: torch.Tensor, theta0: torch.Tensor, alpha: float
) -> torch.Tensor:
    """Write the corrected average to `out`. The returned scalar is finite if all of it is."""
    total = ema.new_zeros(())
    for out_part, ema_part, theta_part, theta0_part in _chunks(out, ema, theta, theta0):
        values = corrected(ema_part, theta_part, theta0_part, alpha)
        total += values.sum()
        out_part.copy_(values)
    return total


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors that have one shape."""
    limit = CPU_CHUNK if tensors[0].is_cpu else DEVICE_CHUNK
    if tensors[0].numel() <= limit:
        return iter([tensors])
    if all(tensor.is_contiguous() for tensor in tensors):
        tensors = tuple(tensor.view(-1) for tensor in tensors)
    rows = max(1, limit // math.prod(tensors[0].shape[1:]))
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
