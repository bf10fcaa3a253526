"""Hearing of the `step` calls of every torch optimizer, and of wrappers around them."""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_PLAIN_WRAPPERS = ("accelerate.", "lightning", "pytorch_lightning.")
"""The packages whose wrappers of an optimizer never move a weight."""


class Watcher(Protocol):
    given: Sequence[Any]
    """The optimizers that keep this watcher alive."""

    def before(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None: ...
    def after(self, optimizer: Any, *_: Any) -> None: ...
    def catch_up(self) -> None: ...
    def loaded(self, optimizer: Any) -> None: ...


_watchers: WeakSet[Watcher] = WeakSet()


def connect(watcher: Watcher, undo: ExitStack) -> None:
    for optimizer in watcher.given:
        # Hooks where there are any: LR schedulers and Accelerate replace `optimizer.step`.
        if _has_hooks(optimizer):
            undo.enter_context(optimizer.register_step_pre_hook(watcher.before))
            undo.enter_context(optimizer.register_step_post_hook(watcher.after))
            undo.enter_context(optimizer.register_load_state_dict_post_hook(watcher.loaded))
        else:
            _replace_step(optimizer, _watched_step)
    _watch_all_optimizers()
    _watchers.add(watcher)
    undo.callback(_watchers.discard, watcher)


def inside_a_wrapper() -> bool:
    """Whether the `step` of something like an optimizer is running, and may yet move weights.

    From its next call on, watchers hear when that `step` returns.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    steps = (f for f in frames if f.f_code.co_name == "step" and f.f_code.co_argcount)
    wrappers = [
        caller
        for caller in (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in steps)
        if all(hasattr(caller, name) for name in ("step", "param_groups", "__dict__"))
        and not type(caller).__module__.startswith(_PLAIN_WRAPPERS)
    ]
    if wrappers and not _has_hooks(wrappers[-1]):
        _replace_step(wrappers[-1], _surrounding_step)
    return bool(wrappers)


def _replace_step(optimizer: Any, step: Callable[..., Any]) -> None:
    """`step` refers to no watcher, so that a deep copy of the optimizer steps itself."""
    if "_unwatched_step" not in vars(optimizer):
        optimizer._unwatched_step = optimizer.step
        optimizer.step = MethodType(step, optimizer)


def _has_hooks(optimizer: Any) -> bool:
    """Only `Optimizer.__init__` installs them, which wrappers often leave out."""
    return isinstance(optimizer, Optimizer) and "_zero_grad_profile_name" in vars(optimizer)


@torch.compiler.disable
def _tell(event: str, optimizer: Any, *call: Any) -> None:
    for watcher in list(_watchers):
        if not (optimizer in watcher.given and _has_hooks(optimizer)):
            getattr(watcher, event)(optimizer, *call)


@functools.cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(functools.partial(_tell, "before"))
    register_optimizer_step_post_hook(functools.partial(_tell, "after"))


def _watched_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _tell("before", optimizer, (optimizer, *args), kwargs)
    result = optimizer._unwatched_step(*args, **kwargs)
    _tell("after", optimizer)
    return result


def _surrounding_step(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Of a wrapper whose calls are no steps in themselves."""
    for watcher in list(_watchers):
        watcher.catch_up()
    result = wrapper._unwatched_step(*args, **kwargs)
    _tell("after", wrapper)
    return result


# Or the wrapper's LR scheduler would warn that its own replacement of `step` is gone.
vars(_surrounding_step)["_wrapped_by_lr_sched"] = True
