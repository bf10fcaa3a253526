"""Where the state lives, and how state on the host keeps up with weights on a GPU.

Also here: copies to the host that nobody waits for, and two kinds of host memory that torch does
not offer, pinned in exactly the size asked for, and on huge pages.
"""

import contextlib
import functools
import mmap
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, get_args

import torch

from scale_bema.averaging.blend import THETA0
from scale_bema.errors import InputError

Offload = Literal["theta0", "all"]


_CACHE_LINE = 64
_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every GPU."""


class StatePlacement:
    """Allocates the state. By default each tensor lies on the device of its master."""

    def __init__(
        self, offload: Offload | None = None, device: str | torch.device | None = None
    ) -> None:
        if offload is not None and offload not in get_args(Offload):
            raise InputError(f'offload is None, "theta0" or "all", not {offload!r}.')
        self._offload = offload
        self._device = None if device is None else _checked_device(device)
        if offload and self._device and self._device.type == "cpu":
            self._device = None  # `offload` overrides the callbacks' default of device="cpu"
        self._gpus: set[torch.device] = set()
        """The GPUs whose masters have state on the host."""
        self._in_flight = False
        """Whether an update may still be running on a side stream."""

    def allocate(self, name: str, master: torch.Tensor) -> torch.Tensor:
        """The fp32 tensor of the state that is called `name`, for one master."""
        on_host = self._offload == "all" or (self._offload == "theta0" and name == THETA0)
        device = torch.device("cpu") if on_host else self._device or master.device
        if device.type == "cpu" and master.is_cuda:
            self._gpus.add(master.device)
            return host_like(master, torch.float32).copy_(master)
        return torch.empty_like(master, dtype=torch.float32, device=device).copy_(master)

    def move_beside(self, state: list[torch.Tensor], masters: Sequence[torch.Tensor]) -> None:
        """Move state that `device="cpu"` put on the host to its masters' GPUs, if they have room.

        It may take half of the memory that is free at the run's peak. Offloaded state stays.
        """
        needed: Counter[torch.device] = Counter()
        for tensor, master in zip(state, masters, strict=True):
            if tensor.is_cpu and master.is_cuda and not self._offload:
                needed[master.device] += tensor.nbytes
        if needed and all(2 * size <= _spare_bytes(device) for device, size in needed.items()):
            moves = zip(state, masters, strict=True)
            state[:] = [tensor.to(master.device, non_blocking=True) for tensor, master in moves]

    @contextmanager
    def side_stream(self, inputs: Sequence[torch.Tensor], names: Sequence[str]) -> Iterator[None]:
        """Run an update of `names` on a side stream if it crosses to the host.

        It then overlaps the next forward and backward pass, which only read the masters.
        """
        if not self._gpus or (self._offload == "theta0" and THETA0 not in names):
            yield
            return
        with ExitStack() as stack:
            for device in self._gpus:
                _side_stream(device).wait_stream(torch.accelerator.current_stream(device))
                stack.enter_context(_side_stream(device))
            self._in_flight = True
            for tensor in inputs:
                if tensor.device in self._gpus:  # in case it is freed meanwhile
                    tensor.record_stream(_side_stream(tensor.device))
            yield

    def wait_on_device(self) -> None:
        """Before the masters change, make the device (not the host) wait for the last update."""
        if self._in_flight:
            self._in_flight = False
            for device in self._gpus:
                torch.accelerator.current_stream(device).wait_stream(_side_stream(device))

    def synchronize(self) -> None:
        """Wait until the host may read and write the state."""
        for device in self._gpus:
            torch.accelerator.synchronize(device)
        self._in_flight = False


def _checked_device(device: str | torch.device) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f'`device` is "cpu", an accelerator or None, not {device!r}.') from error
    accelerator = torch.accelerator.current_accelerator()
    if parsed.type not in ("cpu", accelerator and accelerator.type):
        raise InputError(f"The state cannot be kept on device {device!r} on this machine.")
    return parsed


def _spare_bytes(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


class HostCopy:
    """Copies small tensors to the host, which can then look at them without waiting for a GPU.

    Tensors that are on the host already are not copied.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        if devices:
            tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._tensors = list(tensors)
        self._events = [torch.accelerator.current_stream(d).record_event() for d in devices]

    def __getstate__(self) -> dict[str, Any]:
        """An event cannot be copied."""
        return {"_tensors": self.result(), "_events": []}

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> list[torch.Tensor]:
        """Waits for the copy, but not for what the device was given after it."""
        for event in self._events:
            event.synchronize()
        return self._tensors


def host_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An empty host tensor that is laid out like `tensor`, and pinned if that is on a GPU.

    torch would round the size of pinned memory up to a power of two.
    """
    like = torch.empty_like(tensor, dtype=dtype, device="meta")
    if tensor.is_cuda and like.nbytes >= mmap.PAGESIZE:
        pages = _Pages(-1, like.nbytes)
        flat = torch.frombuffer(pages, dtype=dtype)
        with torch.cuda.device(tensor.device):
            status = torch.cuda.cudart().cudaHostRegister(flat.data_ptr(), len(pages), _PORTABLE)
            if int(status) == 0:
                pages.registered = flat.data_ptr(), tensor.device, os.getpid()
                return flat.as_strided(like.shape, like.stride())
            # Some sandboxes refuse. CUDA keeps the error for the next kernel, so launch one.
            with contextlib.suppress(RuntimeError):
                tensor.new_ones(1)
    return torch.empty_like(like, device="cpu", pin_memory=tensor.is_cuda)


class _Pages(mmap.mmap):
    """Pinned pages. Like CUDA's own they are a shared mapping, which a fork leaves in place."""

    registered: tuple[int, torch.device, int] | None = None
    """Their address, the GPU that registered them, and the id of the process that did."""

    def __del__(self) -> None:
        if self.registered and self.registered[2] == os.getpid():
            with contextlib.suppress(Exception):  # Python's exit may have taken torch apart
                torch.cuda.synchronize(self.registered[1])  # a copy may still be on its way
                torch.cuda.cudart().cudaHostUnregister(self.registered[0])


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
