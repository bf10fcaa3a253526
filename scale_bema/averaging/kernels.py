"""The arithmetic of an update and of a read, with temporaries no larger than a chunk.

`update` changes the state, `Reader` writes weights into a model, and `blend` returns them. Their
`terms` are the tensors of a `Blend`: its base, then each move's plus and minus.

On a CPU they run in `_native.c`, if it was built at installation. On a GPU a plain update is
`torch._foreach_lerp_`, and reads and other updates run in `triton_kernels`. C and Triton take at
most one move, which is all that an update or an untuned read has. The rest falls back to torch.
"""

import ctypes
import functools
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int64, c_void_p
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

Tensors = Sequence[Tensor]

# On a CPU a chunk should stay in cache between the passes over it. On an accelerator it should
# outlast a kernel launch.
CPU_CHUNK = 1 << 18
DEVICE_CHUNK = 1 << 24


@torch.no_grad()
def update(
    states: Tensors,
    terms: Sequence[Tensors],
    alpha: float,
    beta: float | Tensor,
    masters: Tensors,
    native_updater: "NativeUpdater | None" = None,
) -> None:
    """state ← state + β·(blend − state), for lists of tensors. It runs where the masters are.

    `beta` is an fp32 scalar on a device if the host does not know it. A caller that updates the
    same `states` at every step keeps a `native_updater` for them, which saves its checks.
    """
    if isinstance(beta, Tensor):
        for state, master, *own in zip(states, masters, *terms, strict=True):
            _update_one(state, own, alpha, _fetch(beta, master.device), master.device)
        return

    # The usual update is a plain lerp toward θ, which on a CPU is one call into C for all tensors.
    # Offloaded state may still be on its way from a GPU, so the masters must be on the host too.
    is_lerp = not alpha
    may_be_on_host = terms[0] is masters or all(master.is_cpu for master in masters)
    if is_lerp and may_be_on_host:
        native_updater = native_updater or NativeUpdater(states)
        done = native_updater.lerp(terms[0], beta)
        if done:
            return

    # Otherwise torch takes in one call all tensors that need neither a cast nor a transfer.
    plain_states, plain_targets = [], []
    for state, master, *own in zip(states, masters, *terms, strict=True):
        target = own[0]
        if is_lerp and target.dtype is state.dtype and state.device == master.device:
            plain_states.append(state)
            plain_targets.append(target)
        else:
            _update_one(state, own, alpha, beta, master.device)
    if plain_states:
        torch._foreach_lerp_(plain_states, plain_targets, beta)


def _update_one(
    state: Tensor, terms: Tensors, alpha: float, beta: float | Tensor, device: torch.device
) -> None:
    """State that lies on the host goes to `device` and back, a chunk at a time."""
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
        self._nan_flags: dict[torch.device, Tensor] = {}
        """For each device, a running sum of what was written. It is finite if all values were."""

    def replace_rounded(self, out: Tensor, master: Tensor, terms: Tensors) -> bool:
        """Write to `out` only if the same pass shows that it is `master`, rounded to bf16.

        A swap then needs no backup of `out`. Returns whether it wrote.
        """
        return self._fusable and self._handled_natively(
            native_replace_rounded(out, master, terms, sum(self._alphas))
        )

    def write(self, out: Tensor, terms: Tensors) -> None:
        """Write the blend of `terms` to `out`, which may be one of them."""
        alpha = sum(self._alphas)
        if self._fusable and self._handled_natively(native_read(out, terms, alpha)):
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

    def _handled_natively(self, finite: bool | None) -> bool:
        """Whether the C code took the tensor, in which case `finite` is noted."""
        self._finite &= finite is not False
        return finite is not None


def blend(terms: Tensors, *alphas: float) -> Tensor:
    """base + Σ α·(plus − minus) in fp32. With no moves, the result may be the base itself."""
    device = _compute_device(terms)
    values, *others = (_fetch(term, device) for term in terms)
    for alpha, plus, minus in zip(alphas, others[::2], others[1::2], strict=False):
        moved = plus - minus  # fp32, because `minus` is always state
        values = torch.add(values, moved, alpha=alpha, out=moved)
    return values.float()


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


def _compute_device(terms: Tensors) -> torch.device:
    """An accelerator if a term is on one."""
    return next((term for term in terms if not term.is_cpu), terms[0]).device


def _fetch(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type != "cpu")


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


def _can_fuse(tensors: Tensors) -> bool:
    first = tensors[0]
    return (
        first.is_cuda
        and all(tensor.device == first.device and tensor.is_contiguous() for tensor in tensors)
        and why_not_fused(first.device) is None
    )


def _fused() -> ModuleType:
    """Imported late, since Triton need not be installed."""
    return import_module("scale_bema.averaging.triton_kernels")


# The calls into `_native.c`. Each declines tensors that the C code cannot take.


@functools.cache
def library() -> ctypes.CDLL | None:
    """The compiled `_native.c`, or None if it was not built or does not suit this CPU."""
    spec = find_spec("scale_bema.averaging._native")
    loaded = ctypes.CDLL(spec.origin) if spec else None
    return loaded if loaded and loaded.supported() else None


def _usable_library() -> ctypes.CDLL | None:
    # The C code has one thread. With several, torch gets more of the memory's bandwidth.
    return library() if torch.get_num_threads() == 1 else None


def _on_host_contiguous(tensors: Tensors, *dtypes: torch.dtype) -> bool:
    return all(t.is_cpu and t.dtype in dtypes and t.is_contiguous() for t in tensors)


class NativeUpdater:
    """Updates one list of state tensors in C. The list may grow, but no tensor may move.

    Checking thousands of small tensors would cost a quarter of their update. The checks are
    therefore repeated only when a target's address or size has changed.
    """

    def __init__(self, states: Tensors) -> None:
        self._states = states
        self._seen: tuple[array[int], list[int]] | None = None
        """The addresses and sizes of the last call's targets."""
        self._columns: list[array[int]] = []
        """The C function's arguments: the states' addresses, the targets', and their sizes."""

    def lerp(self, targets: Tensors, beta: float) -> bool:
        """state ← state + β·(target − state). Returns False if it declines."""
        if (code := _usable_library()) is None or not all(target.is_cpu for target in targets[:1]):
            return False
        seen = array("Q", map(Tensor.data_ptr, targets)), [target.nbytes for target in targets]
        if seen != self._seen:
            self._seen, self._columns = seen, []
            alike = [state.shape for state in self._states] == [target.shape for target in targets]
            if alike and _on_host_contiguous([*targets, *self._states], torch.float32):
                addresses = array("Q", map(Tensor.data_ptr, self._states))
                self._columns = [addresses, seen[0], array("q", map(Tensor.numel, targets))]
        if self._columns:
            pointers = (c_void_p(column.buffer_info()[0]) for column in self._columns)
            code.update(c_int64(len(targets)), *pointers, c_float(beta))
        return bool(self._columns)


def native_read(out: Tensor, terms: Tensors, alpha: float) -> bool | None:
    """Write a blend to `out`. Returns whether it is finite, or None if it declines."""
    if (code := _usable_library()) is None or not _can_read(out, terms):
        return None
    bf16 = out.dtype is torch.bfloat16
    return bool(code.read_blend(_pointer(out), bf16, *_blend_arguments(terms, alpha)))


def native_replace_rounded(
    out: Tensor, master: Tensor, terms: Tensors, alpha: float
) -> bool | None:
    """Like `native_read`, but it also declines unless `out` holds `master`, rounded to bf16."""
    code = _usable_library()
    if code is None or out.dtype is not torch.bfloat16 or not _can_read(out, [master, *terms]):
        return None
    finite = code.replace_rounded(_pointer(out), _pointer(master), *_blend_arguments(terms, alpha))
    return None if finite < 0 else bool(finite)


def _can_read(out: Tensor, terms: Tensors) -> bool:
    return (
        _on_host_contiguous(terms, torch.float32)
        and _on_host_contiguous([out], torch.float32, torch.bfloat16)
        and all(term.shape == out.shape for term in terms)
    )


def _blend_arguments(terms: Tensors, alpha: float) -> list[object]:
    base, plus, minus = [*map(_pointer, terms), None, None][:3]
    return [base, plus, minus, c_float(alpha), c_int64(terms[0].numel())]


def _pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
