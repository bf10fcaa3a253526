"""Collectives among the ranks that train: the whole job, or the group of `use_process_group`.

Ranks are numbered within that group. Each function also works in one process without a group.
"""

import atexit
import secrets
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from scale_bema.errors import InputError, ScaleBemaError

K = TypeVar("K")
T = TypeVar("T")


SELF: Any = "this rank alone"
"""A group for `use_process_group` that, unlike one of torch's, takes no other rank to create."""

CONNECT_SECONDS = 60.0
"""How long ranks may take to form a side group, and as long again for every 100 of them."""

_group: ContextVar[dist.ProcessGroup | None] = ContextVar("process_group", default=None)
_devices: WeakKeyDictionary[dist.ProcessGroup, torch.device] = WeakKeyDictionary()
_object_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


@contextmanager
def use_process_group(process_group: dist.ProcessGroup | None) -> Iterator[None]:
    """Keep the block's collectives within `process_group`. None is the default group."""
    outer = _group.get()
    _group.set(process_group)
    try:
        yield
    finally:
        _group.set(outer)


def check_member(process_group: object) -> None:
    """Raise unless `process_group` is None or a group that this rank is in."""
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        outside = process_group is dist.GroupMember.NON_GROUP_MEMBER
        raise InputError(
            "This rank is not in `process_group`. Only the ranks that train call `attach`."
            if outside
            else f"`process_group` is a torch ProcessGroup, not a {type(process_group).__name__}."
        )


def group() -> dist.ProcessGroup | None:
    """What to pass to torch's collectives as `group=`."""
    _pause_at_exit()
    return _group.get()


def _is_distributed() -> bool:
    # A group that has been destroyed must raise, or each of its ranks would go on as rank 0.
    return dist.is_initialized() if _group.get() is None else _group.get() != SELF


def rank() -> int:
    return dist.get_rank(_group.get()) if _is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size(_group.get()) if _is_distributed() else 1


def members() -> list[int]:
    """The global ranks of the group, in its order."""
    if _is_distributed():
        return dist.get_process_group_ranks(_group.get())
    return [dist.get_rank() if dist.is_initialized() else 0]


def side_group(timeout: timedelta | None = None) -> Any:
    """A new gloo group of the same ranks, on which another thread can make collectives.

    torch's `new_group` needs every rank of the job, or else ranks that are in equally many groups.
    """
    if world_size() == 1:
        return SELF
    c10d: Any = dist.distributed_c10d
    timeout = timeout or dist.default_pg_timeout
    # Ranks that are connecting learn of a peer's death only by a timeout, so that one is short.
    # The all-reduce below also makes sure that no rank arrives late.
    connecting = min(timeout, timedelta(seconds=CONNECT_SECONDS * (1 + world_size() / 100)))
    if not hasattr(dist.ProcessGroup, "set_timeout"):  # torch 2.8's gloo keeps its first timeout
        connecting = timeout
    (token,) = all_reduce_max([secrets.randbits(52) if rank() == 0 else 0])  # exact in a float64
    name = f"scale_bema-{int(token):x}"
    side, _ = c10d._new_process_group_helper(
        *(world_size(), rank(), members(), dist.Backend("gloo"), c10d._get_default_store(), name),
        timeout=connecting,
    )
    c10d._world.pg_group_ranks[side] = {member: n for n, member in enumerate(members())}
    _set_timeout(timeout, side)
    return side


def _current() -> Any:
    return group() or dist.group.WORLD


def use_device_of(weights: Iterable[torch.Tensor]) -> None:
    """Make the group's collectives on the model's GPU, which need not be the current one."""
    devices = (weight.device for weight in weights if not (weight.is_cpu or weight.is_meta))
    if _is_distributed() and (device := next(devices, None)):
        _devices[_current()] = device


def collective_device() -> torch.device:
    """Where a tensor must be for a collective."""
    if _is_distributed() and dist.get_backend(_group.get()) != "gloo":
        if _current() in _devices:
            return _devices[_current()]
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None:
            return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


def _object_group() -> dist.ProcessGroup:
    """The group for Python objects. Over NCCL they would take GPU memory, so it is a gloo copy."""
    current = _current()
    if torch.device("cpu") in current._device_types:
        return current
    if current not in _object_groups:
        side, failure = None, "another rank could not connect"
        try:
            side = side_group(current._get_backend(collective_device()).options._timeout)
        except RuntimeError as error:
            failure = str(error)
        if all_reduce_max([side is None])[0]:
            side = None
            warnings.warn(
                f"Python objects go over {dist.get_backend(current)}, since gloo does not work: "
                f"{failure}. Set GLOO_SOCKET_IFNAME to the interface that joins the hosts.",
                stacklevel=2,
            )
        _object_groups[current] = side or current
    return _object_groups[current]


def set_timeout_on_all_groups(timeout: timedelta) -> None:
    """Apply the user's timeout to the groups that an engine created with torch's default."""
    for process_group in dist.distributed_c10d._world.pg_map:
        _set_timeout(timeout, process_group)


def _set_timeout(timeout: timedelta, process_group: dist.ProcessGroup) -> None:
    # Releases that have the public name warn of the private one.
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timeout, process_group)


@cache
def _pause_at_exit() -> None:
    """Keep a job that ends right after a collective from aborting.

    Gloo's threads free a collective's tensors after it has returned, and need the GIL for that. If
    Python is shutting down by then, the process dies with "terminate called without an active
    exception". `destroy_process_group` does not stop the threads while a model refers to the group.
    """
    atexit.register(time.sleep, 0.25)


def _all_reduce(operation: Any, values: Sequence[float]) -> list[float]:
    """Each value reduced over all ranks, in float64."""
    if world_size() == 1:
        return list(values)
    reduced = torch.tensor(values, dtype=torch.float64, device=collective_device())
    dist.all_reduce(reduced, operation, group())
    return reduced.tolist()


all_reduce_sum = partial(_all_reduce, dist.ReduceOp.SUM)
all_reduce_max = partial(_all_reduce, dist.ReduceOp.MAX)


def broadcast_object(value: T) -> T:
    """Rank 0's `value`, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, group=_object_group(), group_src=0)
    return box[0]


def gather_object(value: T) -> list[T]:
    """Every rank's `value` on rank 0, and an empty list elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, group=_object_group(), group_dst=0)
    return values


def reduce_dict(
    mine: Mapping[K, T], combine: Callable[[T, T], T] = lambda first, _: first
) -> dict[K, T]:
    """The union of all ranks' dicts on rank 0, in rank order, and an empty dict elsewhere.

    `combine` joins two values of one key, the lower rank's first, and must not raise. The dicts
    are merged up a binomial tree, so no rank receives more than log2(ranks) of them.
    """
    if world_size() == 1:
        return dict(mine)
    objects = _object_group()
    # A barrier first: unlike a collective, gloo's `recv` keeps `side_group`'s short first timeout.
    all_reduce_max([0])
    merged, me, distance = dict(mine), rank(), 1
    while distance < world_size():
        if me & distance:
            dist.send_object_list([merged], group=objects, group_dst=me - distance)
            return {}
        if me + distance < world_size():
            box: list[Any] = [None]
            dist.recv_object_list(box, group=objects, group_src=me + distance)
            for key, value in box[0].items():
                merged[key] = combine(merged[key], value) if key in merged else value
        distance *= 2
    return merged


@contextmanager
def raise_on_all_ranks(
    kind: type[ScaleBemaError] = ScaleBemaError, action: str = ""
) -> Iterator[None]:
    """Run a block that makes no collective call; if it fails on any rank, raise on all of them.

    Errors of this package keep their class. Others become `kind`, introduced by `action`.
    """
    cause: Exception | None = None
    report: tuple[type[ScaleBemaError], str] | None = None
    try:
        yield
    except ScaleBemaError as error:
        cause, report = error, (type(error), str(error))
    except Exception as error:
        failed = f"{action or 'A step'} failed" + (f" on rank {rank()}" if world_size() > 1 else "")
        cause, report = error, (kind, f"{failed}: {type(error).__name__}: {error}")
    if all_reduce_sum([cause is not None])[0]:
        first = broadcast_object(next(filter(None, gather_object(report)), None))
        assert first is not None
        raise first[0](first[1]) from cause


class StoreBarrier:
    """A barrier that counts arrivals in the rendezvous store instead of making a collective.

    A rank can therefore wait at it while the others are stuck in some other collective. Ranks must
    create their barriers in the same order.
    """

    timeout = 60.0
    """Seconds that `arrive` waits."""

    _created: ClassVar[Counter[int]] = Counter()

    def __init__(self) -> None:
        team = hash(tuple(members()))  # the same in every process, unlike a hash of text
        self._created[team] += 1
        self._key = f"scale_bema/barrier/{team}/{self._created[team]}"
        self._rounds = 0

    def arrive(self, *, wait: bool) -> bool:
        """Count this rank in. With `wait`, return whether all others arrived in time."""
        if world_size() == 1:
            return True
        store = dist.distributed_c10d._get_default_store()
        self._rounds += 1
        key = f"{self._key}/{self._rounds}"
        present = store.add(key, 1)
        deadline = time.monotonic() + self.timeout
        while wait and present < world_size():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
            present = store.add(key, 0)
        return True
