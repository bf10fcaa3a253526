"""The step signal of torch optimizers. Three rules say what a step is:

1. It ends when each optimizer of the step before has stepped, and any wrapper has returned.
2. An optimizer that `attach` was not given counts if it first steps after the second step, or has
   the given ones' weights and more. Others take turns with them, as a critic's or an inner loop's.
3. A step waits no longer for the others when a given optimizer has repeated itself `_PATIENCE`
   times in it, or when a new one repeats itself at all.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any, Protocol
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from scale_bema.callers import called_by
from scale_bema.errors import UnsupportedError, UsageError
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.shard import local

# JOINED engines.optimizer_hooks:
# Hearing of the `step` calls of every torch optimizer, and of wrappers around them.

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


# JOINED engines.optimizer_state:
# What a torch optimizer's state tells about the run.

_UNCOUNTED_STEPS = 8
"""Stands in for the count that SGD lacks. Building and loading a weight writes it less often."""


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def autograd_mark() -> int:
    """A number that grows with each forward pass that records gradients."""
    return torch._C._autograd._get_sequence_nr()


def has_gradients(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def is_dummy_step(optimizer: Optimizer, mark_of_last_step: int) -> bool:
    """Whether the coming step only makes the optimizer allocate its state.

    Such a step has a rate of 0 and gradients of 0. A warm-up's first step has that rate too, but
    follows a forward pass, so its gradients are not read, which would wait for the device.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    if not all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates):
        return False
    if called_by("torch.distributed.checkpoint.state_dict", "_init_optim_state"):
        return True
    if getattr(optimizer, "state", None) or autograd_mark() != mark_of_last_step:
        return False
    gradients = [local(p.grad) for p in parameters(optimizer) if p.grad is not None]
    return bool(gradients) and not any(map(torch.any, gradients))


def has_trained(optimizer: Optimizer) -> bool:
    """Whether the optimizer has more state than a dummy step leaves."""
    return any(_steps(state) > 1 for state in optimizer.state.values())


def was_restored(optimizer: Optimizer) -> bool:
    """Whether the optimizer counts more steps than its weights have had in this process."""
    states = [
        state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict)
    ]
    written: list[Any] = [t for p in parameters(optimizer) for t in (p, local(p))]
    if any(group.get("fused") for group in optimizer.param_groups):  # its writes are not counted
        written = [state.get("step") for state in states]
    writes = max((t._version for t in written if isinstance(t, torch.Tensor)), default=0)
    return any(_steps(state) > writes for state in states)


def _steps(state: Any) -> float:
    if not isinstance(state, dict):
        return 0
    if "step" in state:
        return float(state["step"])
    momentum = state.get("momentum_buffer")
    return _UNCOUNTED_STEPS if momentum is not None and local(momentum).any() else 0


def is_schedule_free(optimizer: Any) -> bool:
    holders = (vars(optimizer), *optimizer.param_groups)
    return hasattr(optimizer, "eval") and any("train_mode" in holder for holder in holders)


@contextmanager
def deferring_mode_switches(optimizers: Sequence[Any]) -> Iterator[None]:
    """Surround a swap, and put off the `eval()` and `train()` calls inside it until its end.

    A schedule-free optimizer moves the weights in those, which are meant for the live ones.
    """
    calls: list[Callable[[], None]] = []
    try:
        with ExitStack() as undo:
            for optimizer in optimizers:
                for name in ("eval", "train") if is_schedule_free(optimizer) else ():
                    method = getattr(optimizer, name)
                    undo.enter_context(patch.object(optimizer, name, partial(calls.append, method)))
            yield
    finally:
        for call in calls:
            call()


# JOINED engines.optimizer_steps:
# The step signal of torch optimizers. Three rules say what a step is:
#
# 1. It ends when each optimizer of the step before has stepped, and any wrapper has returned.
# 2. An optimizer that `attach` was not given counts if it first steps after the second step, or has
#    the given ones' weights and more. Others take turns with them, as a critic's or an inner loop's.
# 3. A step waits no longer for the others when a given optimizer has repeated itself `_PATIENCE`
#    times in it, or when a new one repeats itself at all.

_PATIENCE = 20

Weights = frozenset[int]
Role = int | Weights
"""A given optimizer's index. Others are known by their weights, since loops rebuild them."""


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "The optimizer's step is being captured in a CUDA graph, whose replays would not "
            "update the average. Capture only the forward and backward pass."
        )


class StepWatcher:
    def __init__(
        self,
        adapter: Adapter,
        given: Sequence[Any],
        listener: Listener,
        prepare: Callable[[Optimizer], None] = lambda _: None,
    ) -> None:
        """`prepare` runs before each optimizer's step."""
        self.given, self._listener, self._prepare = given, listener, prepare
        self._modules = adapter.modules
        self._successors: WeakSet[Optimizer] = WeakSet()
        self._taking_turns: set[Weights] = set()
        self._running: dict[int, Weights] = {}
        self._awaited: dict[Role, Weights] = dict(enumerate(map(_weights, given)))
        self._stepped: dict[Role, Weights] = {}
        self._steps = self._repeats = self._calls = self._most_calls = 0
        self._skipped: torch.Tensor | None = None
        self._idle = False
        self._autograd_mark = autograd_mark()
        adapter.step_watcher = self
        connect(self, adapter.on_disconnect)

    @property
    def optimizers(self) -> list[Any]:
        return [*self.given, *self._successors]

    def is_schedule_free(self) -> bool:
        return any(map(is_schedule_free, self.optimizers))

    def weights(self) -> Weights:
        """The parameters that any of the model's optimizers holds."""
        return frozenset().union(*map(_weights, self.optimizers), *self._taking_turns)

    def catch_up(self) -> None:
        """Count a step that ended inside the first call of a wrapper."""
        if not self._awaited:
            self._count(late=True)

    def check(self) -> None:
        """Raise if training has gone on without the steps that count."""
        if self._calls <= 2 * self._most_calls + 1:
            return
        given = self._given_weights()
        critic_warms_up = not self._steps and all(map(given.isdisjoint, self._taking_turns))
        if not critic_warms_up:
            raise UsageError(
                f"Optimizers have made {self._calls} steps while one that `attach` was given made "
                f"none, so the average has missed them. Detach, and attach with the optimizers "
                f"that train the model. `bema.state_dict()` carries the average over."
            )

    @torch.compiler.disable
    def before(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        optimizer = self._stands_for(optimizer)
        self._running.pop(id(optimizer), None)
        weights = _weights(optimizer)
        if optimizer not in self.optimizers and self._is_unrelated(weights):
            return
        closure = kwargs.get("closure") or (args[1:] and args[1])
        if not closure and is_dummy_step(optimizer, self._autograd_mark):
            return
        self._listener.refuse_in_swap("The optimizer's step")
        refuse_graph_capture()
        role = self._role(optimizer, weights)
        self._repeats += role in self._stepped
        patience = _PATIENCE if optimizer in self.given else 1
        if not self._awaited or (role in self._stepped and self._repeats >= patience):
            self._count(late=True)
        self._prepare(optimizer)
        self._listener.before_step()
        self._idle = not closure and not has_gradients(optimizer)
        self._running[id(optimizer)] = weights

    @torch.compiler.disable
    def after(self, optimizer: Any, *_: Any) -> None:
        optimizer = self._stands_for(optimizer)
        # A subclass's `step` that calls its parent's runs the hooks twice.
        weights = self._running.pop(id(optimizer), None)
        if weights is not None and self._awaited:
            self._note_step(optimizer, weights)
        if not self._awaited and not inside_a_wrapper():
            self._count(late=False)

    def _note_step(self, optimizer: Any, weights: Weights) -> None:
        # GradScaler calls a fused optimizer even after an overflow, and has it do nothing.
        found_inf: Any = getattr(optimizer, "found_inf", None)
        self._skipped = None if getattr(found_inf, "is_cpu", True) else found_inf
        if self._skipped is None and found_inf:
            return
        self._calls += 1
        role = self._role(optimizer, weights)
        if optimizer not in self.given:
            is_early = self._steps < 2 and not weights > self._given_weights()
            if is_early or weights in self._taking_turns:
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
        self._autograd_mark = autograd_mark()
        if late:
            self._listener.check_weights()
        self._listener.after_step(self._skipped, idle=self._idle)

    def _stands_for(self, optimizer: Any) -> Any:
        """A given wrapper, if the loop steps its inner optimizer by another way, as under SAM."""
        for wrapper in () if optimizer in self.given else self.given:
            holds_it = any(optimizer is value for value in vars(wrapper).values())
            if holds_it and not inside_a_wrapper():
                return wrapper
        return optimizer

    def _given_weights(self) -> Weights:
        return frozenset().union(*map(_weights, self.given))

    def _role(self, optimizer: Any, weights: Weights) -> Role:
        return self.given.index(optimizer) if optimizer in self.given else weights

    def _is_unrelated(self, weights: Weights) -> bool:
        """Another model's optimizer, or one that adapts the averaged weights inside a swap."""
        ours = (id(p) for module in self._modules for p in module.parameters())
        return self._listener.in_swap or weights.isdisjoint(ours)

    def loaded(self, optimizer: Optimizer) -> None:
        if has_trained(optimizer):
            self._listener.optimizer_restored()


def _weights(optimizer: Optimizer) -> Weights:
    return frozenset(map(id, parameters(optimizer)))
