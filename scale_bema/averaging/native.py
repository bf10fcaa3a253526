"""Calls into `_native.c`, which is built at installation where there is a C compiler.

Each call declines tensors that the C code cannot take, and `kernels` then uses torch.
"""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p
from importlib.util import find_spec

import torch
from torch import Tensor


@functools.cache
def library() -> ctypes.CDLL | None:
    spec = find_spec("scale_bema.averaging._native")
    loaded = ctypes.CDLL(spec.origin) if spec else None
    return loaded if loaded and loaded.supported() else None


def _usable() -> ctypes.CDLL | None:
    # Several threads of torch's reach the memory's limit too, and pass that of one core.
    return library() if torch.get_num_threads() == 1 else None


def _plain(tensors: Sequence[Tensor], *dtypes: torch.dtype) -> bool:
    return all(t.is_cpu and t.dtype in dtypes and t.is_contiguous() for t in tensors)


class Updater:
    """Updates one list of state tensors, which may grow but never move.

    Checking thousands of small tensors would cost a quarter of their update. The checks are
    therefore repeated only when a target's address or size has changed.
    """

    def __init__(self, states: Sequence[Tensor]) -> None:
        self._states = states
        self._seen: tuple[array[int], list[int]] | None = None
        self._columns: list[array[int]] = []

    def __call__(self, targets: Sequence[Tensor], beta: float) -> bool:
        """state ← state + β·(target − state). Returns False if it declines."""
        if (code := _usable()) is None or not all(target.is_cpu for target in targets[:1]):
            return False
        seen = array("Q", map(Tensor.data_ptr, targets)), [target.nbytes for target in targets]
        if seen != self._seen:
            self._seen, self._columns = seen, []
            alike = [state.shape for state in self._states] == [target.shape for target in targets]
            if alike and _plain([*targets, *self._states], torch.float32):
                addresses = array("Q", map(Tensor.data_ptr, self._states))
                self._columns = [addresses, seen[0], array("q", map(Tensor.numel, targets))]
        if self._columns:
            pointers = (c_void_p(column.buffer_info()[0]) for column in self._columns)
            code.update(c_int64(len(targets)), *pointers, c_float(beta))
        return bool(self._columns)


def read_into(out: Tensor, terms: Sequence[Tensor], alpha: float) -> bool | None:
    """Write a blend to `out`. Returns whether it is finite, or None if it declines."""
    if (code := _usable()) is None or not _can_read(out, terms):
        return None
    bf16 = out.dtype is torch.bfloat16
    return bool(code.read_blend(_pointer(out), bf16, *_blend_arguments(terms, alpha)))


def replace_rounded(
    out: Tensor, master: Tensor, terms: Sequence[Tensor], alpha: float
) -> bool | None:
    """As `read_into`, but it also declines unless `out` holds `master`, rounded to bf16."""
    code = _usable()
    if code is None or out.dtype is not torch.bfloat16 or not _can_read(out, [master, *terms]):
        return None
    finite = code.replace_rounded(_pointer(out), _pointer(master), *_blend_arguments(terms, alpha))
    return None if finite < 0 else bool(finite)


def _can_read(out: Tensor, terms: Sequence[Tensor]) -> bool:
    return (
        _plain(terms, torch.float32)
        and _plain([out], torch.float32, torch.bfloat16)
        and all(term.shape == out.shape for term in terms)
    )


def _blend_arguments(terms: Sequence[Tensor], alpha: float) -> list[object]:
    base, plus, minus = [*map(_pointer, terms), None, None][:3]
    return [base, plus, minus, c_float(alpha), c_int64(terms[0].numel())]


def _pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
