"""Agreement between ranks. Every function also works in a single process without a group."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scale_bema.errors import ScaleBemaError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    """Where a tensor must be for a collective on the default group."""
    if dist.is_initialized() and dist.get_backend() != "gloo":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None:
            return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


def spread_timeout(timeout: timedelta) -> None:
    """Give every group this timeout. Engines make their own groups with torch's default."""
    for group in dist.distributed_c10d._world.pg_map:
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def total(values: Sequence[float]) -> list[float]:
    """Each value summed over all ranks, in float64."""
    return _reduce(values, dist.ReduceOp.SUM)


def largest(values: Sequence[float]) -> list[float]:
    """Each value's maximum over all ranks."""
    return _reduce(values, dist.ReduceOp.MAX)


def _reduce(values: Sequence[float], operation: Any) -> list[float]:
    if world_size() == 1:
        return list(values)
    reduced = torch.tensor(values, dtype=torch.float64, device=device())
    dist.all_reduce(reduced, operation)
    return reduced.tolist()


def from_first(value: T) -> T:
    """Rank 0's `value`, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def to_first(value: T) -> list[T]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0)
    return values


@contextmanager
def together(kind: type[ScaleBemaError] = ScaleBemaError, doing: str = "") -> Iterator[None]:
    """Run a block that makes no collective call; if it fails on any rank, raise on all of them.

    Errors of this package keep their class. Others become `kind`, introduced by `doing`.
    """
    cause: Exception | None = None
    try:
        yield
    except Exception as error:
        cause = error
    if not total([cause is not None])[0]:
        return
    report: tuple[type[ScaleBemaError], str] | None = None
    if isinstance(cause, ScaleBemaError):
        report = type(cause), str(cause)
    elif cause is not None:
        where = f" on rank {rank()}" if world_size() > 1 else ""
        report = kind, f"{doing or 'A step'} failed{where}: {type(cause).__name__}: {cause}"
    first = from_first(next(filter(None, to_first(report)), None))
    assert first is not None
    raise first[0](first[1]) from cause


class RollCall:
    """Lets a rank learn whether all others have come as far, without a collective.

    It counts in the rendezvous store, so it works while the others are stuck in a collective.
    Ranks must create their roll calls in the same order.
    """

    patience = 60.0
    """Seconds that `answer` waits."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self._key = f"scale_bema/roll_call/{next(self._numbers)}"
        self._rounds = 0

    def answer(self, *, wait: bool) -> bool:
        """Say that this rank is here. With `wait`, return whether all others came in time."""
        if world_size() == 1:
            return True
        store = dist.distributed_c10d._get_default_store()
        self._rounds += 1
        key = f"{self._key}/{self._rounds}"
        present = store.add(key, 1)
        deadline = time.monotonic() + self.patience
        while wait and present < world_size():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
            present = store.add(key, 0)
        return True
