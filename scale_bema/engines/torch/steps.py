"""The step signal of torch optimizers, also of those that take the given ones' place."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from scale_bema.engines.torch import optimizer_state
from scale_bema.sharding.adapter import Listener

_watchers: WeakSet["_Watcher"] = WeakSet()


def watch(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    listener: Listener,
    on_disconnect: ExitStack,
    prepare: Callable[[Optimizer], None] = lambda _: None,
) -> None:
    """Report each step of `optimizers`, which step in their order. `prepare` runs before it."""
    watcher = _Watcher(model, optimizers, listener, prepare)

    def loaded(optimizer: Optimizer) -> None:
        if optimizer_state.has_trained(optimizer):
            listener.optimizer_restored()

    # Hooks, not a wrapper: LR schedulers and Accelerate replace `optimizer.step`.
    for optimizer in optimizers:
        on_disconnect.callback(optimizer.register_step_pre_hook(watcher.before).remove)
        on_disconnect.callback(optimizer.register_step_post_hook(watcher.after).remove)
        on_disconnect.callback(optimizer.register_load_state_dict_post_hook(loaded).remove)
    _watch_other_optimizers()
    _watchers.add(watcher)
    on_disconnect.callback(_watchers.discard, watcher)


@functools.cache
def _watch_other_optimizers() -> None:
    @torch.compiler.disable
    def tell(hook: Callable[..., None], optimizer: Optimizer, *call: Any) -> None:
        for watcher in list(_watchers):
            if optimizer not in watcher.given:
                hook(watcher, optimizer, *call)

    register_optimizer_step_pre_hook(functools.partial(tell, _Watcher.before))
    register_optimizer_step_post_hook(functools.partial(tell, _Watcher.after))


class _Watcher:
    """Counts a step when the last given optimizer has stepped, or others have done so for it.

    Another optimizer of the model may be a successor, or may take turns with the given ones, as a
    discriminator's does. Only a successor's steps count.
    """

    def __init__(
        self,
        model: nn.Module,
        given: Sequence[Optimizer],
        listener: Listener,
        prepare: Callable[[Optimizer], None],
    ) -> None:
        self.given = given
        self._model, self._listener, self._prepare = model, listener, prepare
        self._counted = 0
        self._stepping: set[int] = set()
        self._autograd_mark = optimizer_state.autograd_mark()
        self._moved: set[int] = set()
        """The parameters that have had a step which is not counted yet."""
        self._full_step: set[int] | None = None
        """The parameters that a step moves, if successors train others than the given ones."""
        self._others: WeakSet[Optimizer] = WeakSet()
        self._taking_turns: WeakSet[Optimizer] = WeakSet()

    @torch.compiler.disable
    def before(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        self._stepping.discard(id(optimizer))
        other = optimizer not in self.given
        if other and _parameter_ids([optimizer]).isdisjoint(map(id, self._model.parameters())):
            return
        closure = kwargs.get("closure") or (args[1:] and args[1])
        if not closure and optimizer_state.is_dummy_step(optimizer, self._autograd_mark):
            return
        self._listener.refuse_in_swap("The optimizer's step")
        if other:
            mine = _parameter_ids([optimizer])
            # A second step in a row shows that the first was a successor's. The weights are
            # still as that one left them, so it can be counted now.
            if mine & self._moved and (
                self._is_newcomer(optimizer) or mine & _parameter_ids(self.given)
            ):
                self._full_step = self._moved
                self._count()
            self._others.add(optimizer)
        self._prepare(optimizer)
        self._listener.before_step()
        self._stepping.add(id(optimizer))

    @torch.compiler.disable
    def after(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass's `step` that calls its parent's runs the hooks twice. GradScaler calls a fused
        # optimizer even after an overflow, and has it do nothing.
        if id(optimizer) not in self._stepping or getattr(optimizer, "found_inf", False):
            return
        self._stepping.remove(id(optimizer))
        if optimizer is self.given[-1]:
            self._taking_turns |= self._others
            self._full_step = None
            self._count()
            return
        self._moved |= _parameter_ids([optimizer])
        if (
            optimizer not in self.given
            and self._is_newcomer(optimizer)
            and self._moved >= (self._full_step or _parameter_ids(self.given))
        ):
            self._count()
        else:
            self._listener.after_uncounted_step()

    def _is_newcomer(self, optimizer: Optimizer) -> bool:
        """One that takes turns has shown that by the second step."""
        return self._counted >= 2 and optimizer not in self._taking_turns

    def _count(self) -> None:
        self._counted += 1
        self._moved, self._autograd_mark = set(), optimizer_state.autograd_mark()
        self._stepping.clear()  # an optimizer that wraps this one must not count the step again
        self._listener.after_step()


def _parameter_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(p) for optimizer in optimizers for p in optimizer_state.parameters(optimizer)}
