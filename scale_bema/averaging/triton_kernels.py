"""Triton kernels that blend, convert and store in one pass. `kernels` decides when they run.

Tensors are contiguous, on one device, and of any floating-point dtype. The arithmetic is fp32.
"""

# Triton reads a kernel's annotations as the types of its arguments, so the others stay bare.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def _blend(base, plus, minus, alpha, offsets, inside, CORRECTED: tl.constexpr):
    value = tl.load(base + offsets, mask=inside, other=0).to(tl.float32)
    if CORRECTED:
        ahead = tl.load(plus + offsets, mask=inside, other=0).to(tl.float32)
        behind = tl.load(minus + offsets, mask=inside, other=0).to(tl.float32)
        value = value + alpha * (ahead - behind)
    return value


@triton.jit
def _offsets(BLOCK: tl.constexpr):
    # In 64 bits, because a flat shard may pass 2³¹ elements.
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def update_kernel(
    state,
    base,
    plus,
    minus,
    alpha,
    beta,
    beta_at,
    count,
    CORRECTED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    if beta_at is not None:
        beta = tl.load(beta_at)
    offsets = _offsets(BLOCK)
    inside = offsets < count
    target = _blend(base, plus, minus, alpha, offsets, inside, CORRECTED)
    old = tl.load(state + offsets, mask=inside, other=0)
    # From the nearer end, as torch.lerp does: β = 1 then gives the target exactly.
    gap = target - old
    new = tl.where(beta < 0.5, old + beta * gap, target - (1 - beta) * gap)
    tl.store(state + offsets, new, mask=inside)


@triton.jit
def read_kernel(
    out,
    base,
    plus,
    minus,
    alpha,
    nan_flag,
    count,
    CORRECTED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    offsets = _offsets(BLOCK)
    inside = offsets < count
    value = _blend(base, plus, minus, alpha, offsets, inside, CORRECTED)
    tl.store(out + offsets, value.to(out.dtype.element_ty), mask=inside)
    # Only a sum that is not finite is stored, so the blocks need no atomic.
    total = tl.sum(value)
    tl.store(nan_flag, total, mask=~(tl.abs(total) < float("inf")))


def update(
    state: torch.Tensor, terms: Sequence[torch.Tensor], alpha: float, beta: float | torch.Tensor
) -> None:
    """state ← state + β·(blend − state)"""
    value_or_place = (0.0, beta) if isinstance(beta, torch.Tensor) else (float(beta), None)
    _launch(update_kernel, state, terms, alpha, *value_or_place)


def read_into(
    out: torch.Tensor, terms: Sequence[torch.Tensor], alpha: float, nan_flag: torch.Tensor
) -> None:
    """Write the blend to `out`, and make the fp32 scalar `nan_flag` NaN or infinite if it is."""
    _launch(read_kernel, out, terms, alpha, nan_flag)


def _launch(
    kernel: triton.JITFunction,
    out: torch.Tensor,
    terms: Sequence[torch.Tensor],
    alpha: float,
    *more: float | torch.Tensor | None,
) -> None:
    corrected, count = len(terms) > 1, out.numel()
    pointers = terms if corrected else [terms[0]] * 3
    if count:
        with torch.cuda.device_of(out):
            grid = (triton.cdiv(count, BLOCK),)
            kernel[grid](out, *pointers, float(alpha), *more, count, corrected, BLOCK)
