"""The step signal of torch optimizers. Three rules say what a step is:

1. It ends when each optimizer of the step before has stepped, and any wrapper has returned.
2. An optimizer that `attach` was not given counts only if it first steps after the second step.
   One that is there earlier takes turns with the given ones, as a critic's or an inner loop's does.
3. A step waits no longer for the others when a given optimizer has repeated itself `_PATIENCE`
   times in it, or when a new one repeats itself at all.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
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
from scale_bema.errors import UnsupportedError, UsageError
from scale_bema.sharding.adapter import Adapter, Listener

_PATIENCE = 20
_PLAIN_WRAPPERS = ("accelerate.", "lightning", "pytorch_lightning.")
"""The packages whose wrappers of an optimizer never move a weight."""

Weights = frozenset[int]
Role = int | Weights
"""A given optimizer's index. Others are known by their weights, since loops rebuild them."""

_watchers: WeakSet["StepWatcher"] = WeakSet()


class StepWatcher:
    def __init__(
        self,
        adapter: Adapter,
        given: Sequence[Any],
        listener: Listener,
        prepare: Callable[[Optimizer], None] = lambda _: None,
    ) -> None:
        """`prepare` runs before each optimizer's step."""
        self._given, self._listener, self._prepare = given, listener, prepare
        self._modules = adapter.modules
        self._successors: WeakSet[Optimizer] = WeakSet()
        self._taking_turns: set[Weights] = set()
        self._running: dict[int, Weights] = {}
        self._awaited: dict[Role, Weights] = dict(enumerate(map(_weights, given)))
        self._stepped: dict[Role, Weights] = {}
        self._steps = self._repeats = self._calls = self._most_calls = 0
        self._skipped: torch.Tensor | None = None
        self._idle = False
        self._autograd_mark = optimizer_state.autograd_mark()

        adapter.step_watcher, undo = self, adapter.on_disconnect.callback
        for optimizer in given:
            # Hooks where there are any: LR schedulers and Accelerate replace `optimizer.step`.
            if _has_hooks(optimizer):
                undo(optimizer.register_step_pre_hook(self.before).remove)
                undo(optimizer.register_step_post_hook(self.after).remove)
                undo(optimizer.register_load_state_dict_post_hook(self._loaded).remove)
            elif "_unwatched_step" not in vars(optimizer):
                optimizer._unwatched_step = optimizer.step
                optimizer.step = MethodType(_watched_step, optimizer)
        _watch_all_optimizers()
        _watchers.add(self)
        undo(_watchers.discard, self)

    @property
    def optimizers(self) -> list[Any]:
        return [*self._given, *self._successors]

    def catch_up(self) -> None:
        """Count a step that ended inside a wrapper which has no hooks."""
        if not self._awaited:
            self._count(late=True)

    def check(self) -> None:
        """Raise if training has gone on without the steps that count."""
        if self._calls <= 2 * self._most_calls + 1:
            return
        given = frozenset().union(*map(_weights, self._given))
        critic_warms_up = not self._steps and all(map(given.isdisjoint, self._taking_turns))
        if not critic_warms_up:
            raise UsageError(
                f"Optimizers have made {self._calls} steps while one that `attach` was given made "
                f"none, so the average has missed them. Detach, and attach with the optimizers "
                f"that train the model. `bema.state_dict()` carries the average over."
            )

    @torch.compiler.disable
    def before(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self._running.pop(id(optimizer), None)
        weights = _weights(optimizer)
        if optimizer not in self.optimizers and self._is_unrelated(weights):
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
        role = self._role(optimizer, weights)
        self._repeats += role in self._stepped
        patience = _PATIENCE if optimizer in self._given else 1
        if not self._awaited or (role in self._stepped and self._repeats >= patience):
            self._count(late=True)
        self._prepare(optimizer)
        self._listener.before_step()
        self._idle = not closure and not optimizer_state.has_gradients(optimizer)
        self._running[id(optimizer)] = weights

    @torch.compiler.disable
    def after(self, optimizer: Any, *_: Any) -> None:
        # A subclass's `step` that calls its parent's runs the hooks twice.
        weights = self._running.pop(id(optimizer), None)
        if weights is not None and self._awaited:
            self._note_step(optimizer, weights)
        if not self._awaited and not _inside_a_wrapper():
            self._count(late=False)

    def _note_step(self, optimizer: Any, weights: Weights) -> None:
        # GradScaler calls a fused optimizer even after an overflow, and has it do nothing.
        found_inf: Any = getattr(optimizer, "found_inf", None)
        self._skipped = None if getattr(found_inf, "is_cpu", True) else found_inf
        if self._skipped is None and found_inf:
            return
        self._calls += 1
        role = self._role(optimizer, weights)
        if optimizer not in self._given:
            if self._steps < 2 or weights in self._taking_turns:
                self._taking_turns.add(weights)
                return
            self._successors.add(optimizer)
        self._stepped[role] = weights
        if self._awaited.pop(role, None) is None:  # it stands in for those whose weights it has
            self._awaited = {r: own for r, own in self._awaited.items() if not own <= weights}

    def _count(self, *, late: bool) -> None:
        self._awaited, self._stepped = self._stepped, {}
        self._steps += 1
        self._most_calls = max(self._most_calls, self._calls)
        self._calls = self._repeats = 0
        self._running.clear()  # an optimizer that wraps this one must not start the next step
        self._autograd_mark = optimizer_state.autograd_mark()
        if late:
            self._listener.check_weights()
        self._listener.after_step(self._skipped, idle=self._idle)

    def _role(self, optimizer: Any, weights: Weights) -> Role:
        return self._given.index(optimizer) if optimizer in self._given else weights

    def _is_unrelated(self, weights: Weights) -> bool:
        """Another model's optimizer, or one that adapts the averaged weights inside a swap."""
        ours = (id(p) for module in self._modules for p in module.parameters())
        return self._listener.in_swap or weights.isdisjoint(ours)

    def _loaded(self, optimizer: Optimizer) -> None:
        if optimizer_state.has_trained(optimizer):
            self._listener.optimizer_restored()


def _weights(optimizer: Optimizer) -> Weights:
    return frozenset(map(id, optimizer_state.parameters(optimizer)))


def _inside_a_wrapper() -> bool:
    """Whether the `step` of something like an optimizer is running, and may yet move weights."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "step")
    return any(
        hasattr(caller, "param_groups") and not type(caller).__module__.startswith(_PLAIN_WRAPPERS)
        for caller in callers
    )


def _has_hooks(optimizer: Any) -> bool:
    """Only `Optimizer.__init__` installs them, which wrappers often leave out."""
    return isinstance(optimizer, Optimizer) and "_zero_grad_profile_name" in vars(optimizer)


@torch.compiler.disable
def _tell(hook: Callable[..., None], optimizer: Any, *call: Any) -> None:
    for watcher in list(_watchers):
        if not (optimizer in watcher._given and _has_hooks(optimizer)):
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
