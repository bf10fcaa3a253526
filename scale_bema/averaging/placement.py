"""Where the state lives, and keeping state on the host in step with weights on an accelerator."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, get_args

import torch

from scale_bema.averaging.blend import THETA0
from scale_bema.averaging.pinned import host_like
from scale_bema.errors import InputError

Offload = Literal["theta0", "all"]


class StatePlacement:
    """By default each tensor of the state lies beside its master."""

    def __init__(self, offload: Offload | None = None, device: torch.device | None = None) -> None:
        if offload is not None and offload not in get_args(Offload):
            raise InputError(f'offload is None, "theta0" or "all", not {offload!r}.')
        self._offload, self._device = offload, device
        self._gpus: set[torch.device] = set()
        """Those that have state on the host."""
        self._in_flight = False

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

        It may take half of the memory that the run's peak leaves free. `offload` is not overruled.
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
        """Make the device, not the host, wait for the last update. The optimizer's step follows."""
        if self._in_flight:
            self._in_flight = False
            for device in self._gpus:
                torch.accelerator.current_stream(device).wait_stream(_side_stream(device))

    def synchronize(self) -> None:
        """Wait until the host may read and write the state."""
        for device in self._gpus:
            torch.accelerator.synchronize(device)
        self._in_flight = False


def _spare_bytes(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def state_device(device: str | torch.device | None) -> torch.device | None:
    """The `device` argument, checked."""
    if device is None:
        return None
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f'`device` is "cpu", an accelerator or None, not {device!r}.') from error
    accelerator = torch.accelerator.current_accelerator()
    if parsed.type not in ("cpu", accelerator and accelerator.type):
        raise InputError(f"The state cannot be kept on device {device!r} on this machine.")
    return parsed
