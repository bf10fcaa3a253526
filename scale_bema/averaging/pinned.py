"""Pinned host memory of the size asked for. torch's own is rounded up to a power of two."""

import contextlib
import mmap
import os

import torch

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
    """An empty host tensor that is laid out like `tensor`, and pinned if that is on a GPU."""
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
