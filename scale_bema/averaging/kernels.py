"""The arithmetic of an update and of a read, with temporaries no larger than a chunk.

`terms` are the tensors of a `Blend`: its base, then each move's plus and minus. The fused kernels
take at most one move, which is all that an update or an untuned read has.
"""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import ModuleType

import torch

from scale_bema.averaging import native

Tensors = Sequence[torch.Tensor]

# On a CPU a chunk should stay in cache between the passes over it. On an accelerator it should
# outlast a kernel launch.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 24


@torch.no_grad()
def update(
    states: Tensors,
    terms: Sequence[Tensors],
    alpha: float,
    beta: float | torch.Tensor,
    masters: Tensors,
    native_updater: native.Updater | None = None,
) -> None:
    """state ← state + β·(blend − state), for lists of tensors. It runs where the masters are.

    A caller that updates the same `states` repeatedly passes a `native_updater` that it keeps.
    `beta` is an fp32 scalar on a device if the host does not know it.
    """
    if isinstance(beta, torch.Tensor):
        for state, master, *own in zip(states, masters, *terms, strict=True):
            _update_one(state, own, alpha, _fetch(beta, master.device), master.device)
        return
    # Offloaded state may still be on its way to the host, so the masters must be there too.
    on_host = terms[0] is masters or all(master.is_cpu for master in masters)
    if not alpha and on_host and (native_updater or native.Updater(states))(terms[0], beta):
        return
    plain_states, plain_targets = [], []
    for state, master, *own in zip(states, masters, *terms, strict=True):
        target = own[0]
        if not alpha and target.dtype is state.dtype and state.device == master.device:
            plain_states.append(state)
            plain_targets.append(target)
        else:
            _update_one(state, own, alpha, beta, master.device)
    if plain_states:
        torch._foreach_lerp_(plain_states, plain_targets, beta)


def _update_one(
    state: torch.Tensor,
    terms: Tensors,
    alpha: float,
    beta: float | torch.Tensor,
    device: torch.device,
) -> None:
    for stored, *parts in _chunks([state, *terms], device):
        staged, *parts = (_fetch(part, device) for part in (stored, *parts))
        if _can_fuse([staged, *parts]):
            _fused().update(staged, parts, alpha, beta)
        else:
            staged.lerp_(blend(parts, alpha), beta)
        if staged is not stored:
            stored.copy_(staged, non_blocking=not staged.is_cpu)


@torch.no_grad()
def read_into(outs: Tensors, terms: Sequence[Tensors], *alphas: float) -> bool:
    """Write each blend to its tensor in `outs`. Returns whether all values were finite."""
    # Each flag stays finite while its device's values do.
    nan_flags: dict[torch.device, torch.Tensor] = {}
    fusable = len(alphas) <= 1
    finite = True
    for out, *own in zip(outs, *terms, strict=True):
        is_finite = native.read_into(out, own, sum(alphas)) if fusable else None
        if is_finite is not None:
            finite &= is_finite
            continue
        device = _compute_device(own)
        if device not in nan_flags:
            nan_flags[device] = torch.zeros((), dtype=torch.float32, device=device)
        for out_part, *parts in _chunks([out, *own], device, fusable=fusable):
            parts = [_fetch(part, device) for part in parts]
            if fusable and _can_fuse([out_part, *parts]):
                _fused().read_into(out_part, parts, sum(alphas), nan_flags[device])
            else:
                values = blend(parts, *alphas)
                nan_flags[device] += values.sum()
                out_part.copy_(values)
    return finite and all(nan_flag.isfinite() for nan_flag in nan_flags.values())


def blend(terms: Tensors, *alphas: float) -> torch.Tensor:
    """base + Σ α·(plus − minus) in fp32. A lone base may not be copied."""
    device = _compute_device(terms)
    values, *others = (_fetch(term, device) for term in terms)
    for alpha, plus, minus in zip(alphas, others[::2], others[1::2], strict=False):
        moved = plus - minus  # fp32, because `minus` is always state
        values = torch.add(values, moved, alpha=alpha, out=moved)
    return values.float()


@functools.cache
def why_not_fused(device: torch.device | str) -> str | None:
    """None if the Triton kernels are used on `device`. The first call tries them out."""
    if torch.device(device).type != "cuda":
        return "the Triton kernels need a CUDA device"
    if os.environ.get("SCALE_BEMA_TRITON") == "0":
        return "SCALE_BEMA_TRITON is 0"
    try:
        ones = torch.ones(16, dtype=torch.float32, device=device)
        _fused().update(ones.clone(), [ones], 0.0, 0.5)
    except Exception as error:  # no triton, no C compiler for its launcher, too old a card, …
        return f"Triton does not work: {type(error).__name__}: {error}"
    return None


def _fused() -> ModuleType:
    return import_module("scale_bema.averaging.triton_kernels")


def _can_fuse(tensors: Tensors) -> bool:
    first = tensors[0]
    return (
        first.is_cuda
        and all(tensor.device == first.device and tensor.is_contiguous() for tensor in tensors)
        and why_not_fused(first.device) is None
    )


def _compute_device(terms: Tensors) -> torch.device:
    """An accelerator if a term is on one."""
    return next((term for term in terms if not term.is_cpu), terms[0]).device


def _fetch(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type != "cpu")


def _chunks(tensors: Tensors, device: torch.device, *, fusable: bool = True) -> Iterator[Tensors]:
    """Matching views of tensors that have one shape. A fused kernel has no temporary to bound."""
    limit = CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK
    fused = fusable and tensors[0].device == device and _can_fuse(tensors)
    if fused or tensors[0].numel() <= limit:
        return iter([tensors])
    if all(tensor.is_contiguous() for tensor in tensors):
        tensors = [tensor.view(-1) for tensor in tensors]
    rows = max(1, limit // math.prod(tensors[0].shape[1:]))
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
