"""Calls into `_native.c`, which is built at installation where there is a C compiler.

Each function declines tensors that the C code cannot take, and `kernels` then uses torch.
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


def update(states: Sequence[Tensor], targets: Sequence[Tensor], beta: float) -> bool:
    """state ← state + β·(target − state). Returns False if it declines."""
    code = _usable()
    if code is None or not _plain([*targets, *states], torch.float32):
        return False
    sizes = array("q", map(Tensor.numel, states))
    if sizes != array("q", map(Tensor.numel, targets)):
        return False
    columns = [*(array("Q", map(Tensor.data_ptr, some)) for some in (states, targets)), sizes]
    code.update(
        c_int64(len(sizes)), *(c_void_p(c.buffer_info()[0]) for c in columns), c_float(beta)
    )
    return True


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
    return bool(code.read_into(c_void_p(out.data_ptr()), bf16, *pointers, c_float(alpha), size))
