"""The step signal of torch optimizers, also of those that take the given ones' place."""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from scale_bema.engines import optimizer_state
from scale_bema.errors import UnsupportedError
from scale_bema.sharding.adapter import Adapter, Listener

_SETTLING = 2
"""Steps by which a loop has shown which of its optimizers take turns."""

_watchers: WeakSet["StepWatcher"] = WeakSet()


class StepWatcher:
    """Counts a step when the last given optimizer has stepped, or successors have done so for it.

    Another optimizer of the model is a successor unless it takes turns with the given ones, as a
    critic's or an inner loop's does. It is known by its parameters, since loops rebuild optimizers.
    """

    def __init__(
        self,
        adapter: Adapter,
        given: Sequence[Any],
        listener: Listener,
        prepare: Callable[[Optimizer], None] = lambda _: None,
    ) -> None:
        """`given` step in their order. `prepare` runs before each optimizer's step."""
        self._given, self._listener, self._prepare = given, listener, prepare
        self._modules = adapter.modules
        self._counted = 0
        self._stepping: set[int] = set()
        self._skipped: torch.Tensor | None = None
        self._autograd_mark = optimizer_state.autograd_mark()
        self._moved: set[int] = set()
        """The parameters that have had a step which is not counted yet."""
        self._full_step: set[int] | None = None
        """The parameters that one step moves, while successors make the steps."""
        self._others: WeakSet[Optimizer] = WeakSet()
        self._turn: list[frozenset[int]] = []
        """The parameters of the other optimizers that have stepped since the given ones."""
        self._taking_turns: set[frozenset[int]] = set()
        self._connect(adapter)

    @property
    def optimizers(self) -> list[Any]:
        return [*self._given, *self._others]

    def _connect(self, adapter: Adapter) -> None:
        undo = adapter.on_disconnect.callback
        for optimizer in self._given:
            # Hooks where there are any: LR schedulers and Accelerate replace `optimizer.step`.
            if _has_hooks(optimizer):
                undo(optimizer.register_step_pre_hook(self.before).remove)
                undo(optimizer.register_step_post_hook(self.after).remove)
            elif "_unwatched_step" not in vars(optimizer):
                optimizer._unwatched_step = optimizer.step
                optimizer.step = MethodType(_watched_step, optimizer)
            if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
                undo(optimizer.register_load_state_dict_post_hook(self._loaded).remove)
        _watch_all_optimizers()
        _watchers.add(self)
        undo(_watchers.discard, self)

    def _loaded(self, optimizer: Optimizer) -> None:
        if optimizer_state.has_trained(optimizer):
            self._listener.optimizer_restored()

    @torch.compiler.disable
    def before(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        self._stepping.discard(id(optimizer))
        mine = None if optimizer in self._given else _parameter_ids([optimizer])
        if mine is not None and self._is_unrelated(mine):
            return
        closure = kwargs.get("closure") or (args[1:] and args[1])
        if not closure and optimizer_state.is_dummy_step(optimizer, self._autograd_mark):
            return
        self._listener.refuse_in_swap("The optimizer's step")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "The optimizer's step is being captured in a CUDA graph, whose replays would not "
                "update the average. Capture only the forward and backward pass."
            )
        if mine is not None:
            self._others.add(optimizer)
            # A second step of the same weights shows that the first was a whole one. They are
            # still as it left them, so it can be counted now.
            if self._may_succeed(mine) and not mine.isdisjoint(self._moved):
                self._count(full_step=self._moved)
        self._prepare(optimizer)
        self._listener.before_step()
        self._stepping.add(id(optimizer))

    @torch.compiler.disable
    def after(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass's `step` that calls its parent's runs the hooks twice.
        if id(optimizer) not in self._stepping:
            return
        # GradScaler calls a fused optimizer even after an overflow, and has it do nothing.
        found_inf: Any = getattr(optimizer, "found_inf", None)
        self._skipped = None if getattr(found_inf, "is_cpu", True) else found_inf
        if self._skipped is None and found_inf:
            return
        self._stepping.remove(id(optimizer))
        if optimizer is self._given[-1]:
            self._end_turn()
            self._count(full_step=None)
            return
        mine, is_given = _parameter_ids([optimizer]), optimizer in self._given
        if not is_given and (len(self._turn) < 2 or mine not in self._turn):
            self._turn.append(mine)
        if is_given or self._may_succeed(mine):
            self._moved |= mine
            if not is_given and self._moved >= (full := self._full_step or self._given_ids()):
                self._count(full_step=set(full))
                return
        self._listener.after_uncounted_step()

    def _is_unrelated(self, parameters: frozenset[int]) -> bool:
        """Another model's optimizer, or one that adapts the averaged weights inside a swap."""
        ours = (id(p) for module in self._modules for p in module.parameters())
        return parameters.isdisjoint(ours) or (self._listener.in_swap and not self._full_step)

    def _may_succeed(self, parameters: frozenset[int]) -> bool:
        return self._counted >= _SETTLING and parameters not in self._taking_turns

    def _end_turn(self) -> None:
        """Later in a run, several steps in a row on the given ones' weights were a phase of it."""
        turn, self._turn = self._turn, []
        for parameters in set(turn) - self._taking_turns:
            apart = parameters.isdisjoint(self._given_ids())
            if self._counted < _SETTLING or apart or len(turn) == 1:
                self._taking_turns.add(parameters)

    def _count(self, *, full_step: set[int] | None) -> None:
        self._counted += 1
        self._full_step, self._moved = full_step, set()
        self._autograd_mark = optimizer_state.autograd_mark()
        self._stepping.clear()  # an optimizer that wraps this one must not count the step again
        self._listener.after_step(self._skipped)

    def _given_ids(self) -> frozenset[int]:
        return _parameter_ids(self._given)

    def _is_hooked_to(self, optimizer: Any) -> bool:
        return optimizer in self._given and _has_hooks(optimizer)


def _has_hooks(optimizer: Any) -> bool:
    """A wrapper that never ran `Optimizer.__init__` has nowhere to keep them."""
    return isinstance(optimizer, Optimizer) and hasattr(optimizer, "_optimizer_step_pre_hooks")


@torch.compiler.disable
def _tell(hook: Callable[..., None], optimizer: Any, *call: Any) -> None:
    for watcher in list(_watchers):
        if not watcher._is_hooked_to(optimizer):
            hook(watcher, optimizer, *call)


@functools.cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(functools.partial(_tell, StepWatcher.before))
    register_optimizer_step_post_hook(functools.partial(_tell, StepWatcher.after))


def _watched_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """It refers to no watcher, so that a deep copy of the optimizer steps itself."""
    _tell(StepWatcher.before, optimizer, (optimizer, *args), kwargs)
    result = optimizer._unwatched_step(*args, **kwargs)
    _tell(StepWatcher.after, optimizer)
    return result


def _parameter_ids(optimizers: Iterable[Optimizer]) -> frozenset[int]:
    return frozenset(id(p) for each in optimizers for p in optimizer_state.parameters(each))
