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
    code = _usable()
    if (
        code is None
        or not (_plain(terms, torch.float32) and _plain([out], torch.float32, torch.bfloat16))
        or any(term.shape != out.shape for term in terms)
    ):
        return None
    pointers = [*(c_void_p(term.data_ptr()) for term in terms), None, None][:3]
    bf16, size = out.dtype is torch.bfloat16, c_int64(out.numel())
    return bool(code.read_blend(c_void_p(out.data_ptr()), bf16, *pointers, c_float(alpha), size))
