"""Noticing what a loop does to its model between steps: new layers, pruning, parametrizations."""

import functools
import operator
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize, prune

from scale_bema.callers import called_by


class Snapshot:
    """What some modules' tables of layers or parameters hold, for a quick check at each step."""

    def __init__(self, tables: Iterable[Any] = ()) -> None:
        self._tables = [table for table in tables if isinstance(table, dict)]  # not TorchScript's
        self._holders = [table for table in self._tables for _ in table]
        self._names = [name for table in self._tables for name in table]
        self._values = [value for table in self._tables for value in table.values()]

    def is_current(self) -> bool:
        if sum(map(len, self._tables)) != len(self._values):
            return False
        found = list(map(dict.get, self._holders, self._names))
        if all(map(operator.is_, found, self._values)):
            return True
        pairs = zip(found, self._values, strict=True)
        return all(now is before or _is_gathered_copy(now, before) for now, before in pairs)


def _is_gathered_copy(now: Any, before: Any) -> bool:
    """FSDP2 leaves one in a parameter's place after a forward pass."""
    if now is None or not isinstance(before, DTensor):
        return False
    return getattr(now, "device_mesh", None) != before.device_mesh


class Follower(Protocol):
    def masking(self, parameter: torch.Tensor, mask: torch.Tensor) -> AbstractContextManager[None]:
        """Surround the multiplication of any model's `parameter` by its pruning mask."""

    def rewriting(self, parameter: torch.Tensor, new: torch.Tensor) -> AbstractContextManager[None]:
        """Surround the write that gives any model's `parameter` another meaning."""


_followers: WeakSet[Follower] = WeakSet()


def report_to(follower: Follower, until: ExitStack) -> None:
    _wrap_torch()
    _followers.add(follower)
    until.callback(_followers.discard, follower)


@functools.cache
def _wrap_torch() -> None:
    """Torch has no hooks for these writes, and they leave no trace but the new values."""
    remove, write = prune.BasePruningMethod.remove, parametrize._maybe_set

    @functools.wraps(remove)
    def remove_pruning(method: prune.BasePruningMethod, module: nn.Module) -> None:
        parameter = getattr(module, f"{method._tensor_name}_orig")
        mask = getattr(module, f"{method._tensor_name}_mask")
        with ExitStack() as stack:
            for follower in _followers:
                stack.enter_context(follower.masking(parameter, mask))
            remove(method, module)

    @functools.wraps(write)
    def write_original(parameter: torch.Tensor, new: torch.Tensor) -> None:
        with ExitStack() as stack:
            # An assignment to a parametrized weight is an ordinary write, such as a projection.
            if not called_by(parametrize.__name__, "right_inverse"):
                for follower in _followers:
                    stack.enter_context(follower.rewriting(parameter, new))
            write(parameter, new)

    setattr(prune.BasePruningMethod, "remove", remove_pruning)  # noqa: B010 (for mypy)
    setattr(parametrize, "_maybe_set", write_original)  # noqa: B010
