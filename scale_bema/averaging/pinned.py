"""Host memory that torch does not offer: pinned in the size asked for, or on huge pages."""

import contextlib
import mmap
import os
from collections.abc import Sequence

import torch

_CACHE_LINE = 64
_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every GPU."""


class _Pages(mmap.mmap):
    """Shared, as CUDA's own are, so that a fork neither copies nor moves them."""

    registered: tuple[int, torch.device, int] | None = None
    """The address, the GPU and the process."""

    def __del__(self) -> None:
        if self.registered and self.registered[2] == os.getpid():
            with contextlib.suppress(Exception):  # Python's exit may have taken torch apart
                torch.cuda.synchronize(self.registered[1])  # a copy may still be on its way
                torch.cuda.cudart().cudaHostUnregister(self.registered[0])


def host_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An empty host tensor that is laid out like `tensor`, and pinned if that is on a GPU.

    torch would round the size of pinned memory up to a power of two.
    """
    like = torch.empty_like(tensor, dtype=dtype, device="meta")
    if tensor.is_cuda and like.nbytes >= mmap.PAGESIZE:
        pages = _Pages(-1, like.nbytes)
        flat = torch.frombuffer(pages, dtype=dtype)
        with torch.cuda.device(tensor.device):
            if not int(
                torch.cuda.cudart().cudaHostRegister(flat.data_ptr(), len(pages), _PORTABLE)
            ):
                pages.registered = flat.data_ptr(), tensor.device, os.getpid()
                return flat.as_strided(like.shape, like.stride())
            # Some sandboxes refuse. CUDA keeps the error for the next kernel, so launch one.
            with contextlib.suppress(RuntimeError):
                tensor.new_ones(1)
    return torch.empty_like(like, device="cpu", pin_memory=tensor.is_cuda)


def huge_pages_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Empty host tensors in one mapping. Faults on small pages would triple the time of a copy."""
    sizes = [-(-tensor.nbytes // _CACHE_LINE) * _CACHE_LINE for tensor in tensors]
    pages = mmap.mmap(-1, sum(sizes) + 1, mmap.MAP_PRIVATE)  # a mapping cannot be empty
    with contextlib.suppress(AttributeError, OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    parts = torch.frombuffer(pages, dtype=torch.uint8)[:-1].split(sizes)
    return [
        part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for part, tensor in zip(parts, tensors, strict=True)
    ]
