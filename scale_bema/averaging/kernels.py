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


class Reader:
    """Writes one blend to tensor after tensor. Only `all_finite` waits for a device."""

    def __init__(self, *alphas: float) -> None:
        self._alphas, self._fusable = alphas, len(alphas) <= 1
        self._finite = True
        self._nan_flags: dict[torch.device, torch.Tensor] = {}
        """Each stays finite while its device's values do."""

    def replace_rounded(self, out: torch.Tensor, master: torch.Tensor, terms: Tensors) -> bool:
        """Write only if the same pass can show that `out` is `master`, rounded. True if it did."""
        return self._fusable and self._note(
            native.replace_rounded(out, master, terms, sum(self._alphas))
        )

    def write(self, out: torch.Tensor, terms: Tensors) -> None:
        """`out` may be one of the terms."""
        alpha = sum(self._alphas)
        if self._fusable and self._note(native.read_into(out, terms, alpha)):
            return
        device = _compute_device(terms)
        if device not in self._nan_flags:
            self._nan_flags[device] = torch.zeros((), dtype=torch.float32, device=device)
        for out_part, *parts in _chunks([out, *terms], device, fusable=self._fusable):
            parts = [_fetch(part, device) for part in parts]
            if self._fusable and _can_fuse([out_part, *parts]):
                _fused().read_into(out_part, parts, alpha, self._nan_flags[device])
            else:
                values = blend(parts, *self._alphas)
                self._nan_flags[device] += values.sum()
                out_part.copy_(values)

    def all_finite(self) -> bool:
        return self._finite and all(flag.isfinite() for flag in self._nan_flags.values())

    def _note(self, finite: bool | None) -> bool:
        """Takes the C code's answer, and returns whether it did the work."""
        self._finite &= finite is not False
        return finite is not None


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
