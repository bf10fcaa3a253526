"""Saves that run one at a time, and on request in the background, from a copy in host memory."""

import ctypes
import functools
import logging
import math
import multiprocessing
import os
import re
import socket
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from multiprocessing.util import Finalize
from pathlib import Path
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from scale_bema.averaging.placement import host_like
from scale_bema.errors import CheckpointError, ScaleBemaError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard

MEMINFO = Path("/proc/meminfo")
MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")

_CONTROLLERS = {
    "": ("memory.max", "memory.current", ""),  # cgroup version 2
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""The files of a cgroup's limit and usage, and the prefix of its subtree's `memory.stat` lines."""


USABLE_SHARE = 0.8
"""Of a host's available memory, what the copies may take. Training needs the rest."""

Groups = Mapping[str, list[tuple[Shard, torch.Tensor]]]
"""The tensors of a store: for each group, shards with the local tensors that they lie in."""


class _Write(Future[None]):
    """A save's future, which notes whether the program has seen how the save ended."""

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unchecked_writes.discard(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error


_unchecked_writes: set[_Write] = set()
"""This process's writes in the background, until the program has seen how they ended."""
os.register_at_fork(after_in_child=_unchecked_writes.clear)


class Saver:
    """Runs one save at a time. Every rank calls every method."""

    def __init__(self) -> None:
        self.failed = False
        """Whether this rank already knows that the write in the background has failed."""
        self._side_group: Any = None
        self._buffers: list[torch.Tensor] = []
        self._in_flight: _Write | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a hook shares neither the thread nor the process group."""
        return Saver, ()

    def connect(self, timeout: timedelta | None = None) -> None:
        """Open a process group for background saves, whose collectives must not meet training's."""
        self._side_group = self._side_group or ranks.side_group(timeout)

    def save(
        self, write: Callable[..., None], *stores: Groups, blocking: bool = True
    ) -> Future[None]:
        """Call `write(*stores)` after the previous save has ended.

        Unless `blocking`, it runs in another thread on copies of the owned shards, and so must
        read nothing else that training changes. It must fail on all ranks or on none.
        """
        self.wait()
        future = _Write()
        future.set_running_or_notify_cancel()  # one rank cannot leave a collective write
        if blocking or (copies := self._copy(stores)) is None:
            write(*stores)
            future.set_result(None)
            return future
        self.connect()
        first = ranks.rank() == 0

        def run() -> None:
            try:
                with ranks.use_process_group(self._side_group):
                    write(*(_on_copies(groups, copies) for groups in stores))
                future.set_result(None)
            except BaseException as error:
                self._fail(future, error, log=first)

        self._in_flight = future
        _unchecked_writes.add(future)
        _check_at_exit(os.getpid())
        _delay_group_shutdowns()
        Thread(target=run, name="scale_bema save", daemon=False).start()  # Python's exit waits
        return future

    def wait(self) -> None:
        """Wait for the save in flight, and raise its error unless its future already has."""
        if (future := self._in_flight) is not None:
            wait([future])
            self._in_flight, self.failed = None, False
            if future in _unchecked_writes:
                future.result()

    def close(self) -> None:
        """Wait, and free the copy."""
        try:
            self.wait()
        finally:
            self._buffers = []

    def _fail(self, future: _Write, error: BaseException, *, log: bool) -> None:
        if not isinstance(error, ScaleBemaError):
            cause, error = error, CheckpointError(f"{type(error).__name__}: {error}")
            error.__cause__ = cause
        if log:  # the program may end without another save, and without asking the future
            logging.getLogger(__name__).error("A save in the background failed: %s", error)
        self.failed = True
        future.set_exception(error)

    @torch.no_grad()
    def _copy(self, stores: Sequence[Groups]) -> dict[int, torch.Tensor] | None:
        """Host copies, by the id of their original. None on all ranks if one has no room."""
        by_id = {
            id(local): local
            for groups in stores
            for pairs in groups.values()
            for shard, local in pairs
            if shard.owned
        }
        tensors = list(by_id.values())
        fitting = len(tensors) == len(self._buffers) and all(
            tensor.shape == buffer.shape and tensor.dtype == buffer.dtype
            for tensor, buffer in zip(tensors, self._buffers, strict=True)
        )
        # Allocating is a collective, so if one rank needs new buffers, all make them.
        if ranks.all_reduce_max([not fitting])[0] and not self._allocate(tensors):
            return None
        if tensors:
            torch._foreach_copy_(self._buffers, tensors, non_blocking=True)
        for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
            torch.accelerator.synchronize(device)
        return dict(zip(by_id, self._buffers, strict=True))

    def _allocate(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Make new host buffers. False on all ranks if one of them cannot."""
        self._buffers = []
        if not (problem := _lack_of_room(sum(tensor.nbytes for tensor in tensors))):
            refused = False
            try:
                self._buffers = [host_like(tensor, tensor.dtype) for tensor in tensors]
            except (RuntimeError, MemoryError, OSError):  # as under `ulimit -v`
                refused = True
            if not ranks.all_reduce_max([refused])[0]:
                return True
            self._buffers, problem = [], "a rank could not allocate memory for a copy of its state"
        if ranks.rank() == 0:
            warnings.warn(f"This save blocks until it is on disk: {problem}.", stacklevel=2)
        return False


@functools.cache
def _delay_group_shutdowns() -> None:
    """Make `destroy_process_group` wait for background saves, which need their group to the end.

    It first calls `ProcessGroup.shutdown`. A wrapper around the function itself would miss callers
    that have imported it already.
    """
    original = dist.ProcessGroup.shutdown

    def shutdown(self: dist.ProcessGroup) -> None:
        wait(_unchecked_writes.copy())
        original(self)

    dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign]


@functools.cache
def _check_at_exit(pid: int) -> None:
    """End the process with status 1 if a background save failed and the program never asked.

    Cached, so once for each process. Unlike `atexit`, it also runs in multiprocessing's forks.
    """
    Finalize(None, _exit_if_a_save_failed, exitpriority=-100)


def _exit_if_a_save_failed() -> None:
    ended, _ = wait(_unchecked_writes.copy())
    if not any(write.exception() for write in ended):
        return
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        try:
            sys.stdout.flush()
        finally:
            os._exit(1)  # a forked child would otherwise exit with status 0
    # Python's exit handlers cannot set the status. C's run last, when all files are closed.
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)


def _on_copies(groups: Groups, copies: Mapping[int, torch.Tensor]) -> Groups:
    return {
        name: [(shard, copies[id(local)]) for shard, local in pairs if shard.owned]
        for name, pairs in groups.items()
    }


def _lack_of_room(nbytes: int) -> str | None:
    """Names a host whose ranks cannot each take their `nbytes`. A collective."""
    wishes = ranks.gather_object((socket.gethostname(), nbytes, available_memory()))
    needed: Counter[str] = Counter()
    for host, size, _ in wishes:
        needed[host] += size
    problems = (
        f"{host} has no room for a copy of its ranks' state, which takes "
        f"{needed[host] / 1e9:.3g} GB, with {room / 1e9:.3g} GB of memory available"
        for host, _, room in wishes
        if needed[host] > USABLE_SHARE * room
    )
    return ranks.broadcast_object(next(problems, None))


def available_memory() -> float:
    """The bytes that this process can still take, page cache included. Infinite if unknown."""
    if not MEMINFO.exists():
        return math.inf
    room = [1024 * _sum_of("MemAvailable:", MEMINFO)]
    # Slurm and containers kill a job at its cgroup's limit, however much the machine has left.
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CONTROLLERS:
            own = Path(path.lstrip("/"))
            room += [_room_in(CGROUPS / controller / at, controller) for at in (own, *own.parents)]
    return min(room)


def _room_in(cgroup: Path, controller: str) -> float:
    limit, usage, prefix = _CONTROLLERS[controller]
    if not (cgroup / limit).exists() or (most := (cgroup / limit).read_text().strip()) == "max":
        return math.inf
    cached = _sum_of(f"{prefix}(?:in)?active_file", cgroup / "memory.stat")
    return int(most) - int((cgroup / usage).read_text()) + cached


def _sum_of(name: str, path: Path) -> float:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)))
