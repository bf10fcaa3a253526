"""The step signal for torch optimizers: which calls of `optimizer.step()` make a training step.

With one optimizer, each call is a step. `StepWatcher.after` then calls the listener's `after_step`
(in `hook/listener.py`), which updates the average. A loop may also have several optimizers, or
replace them, and then these rules apply:

1. The main optimizers are those that `attach` was given, and their successors.
2. Another optimizer of the model is a successor if it first steps after training step 2, or if it
   holds all of the given ones' weights and more. Otherwise it is auxiliary, as a critic's or an
   inner loop's is. An auxiliary never ends a step, nor does a later one with the same weights.
3. A step ends when each main optimizer of the previous step has stepped again. The first step waits
   for all given ones. A new successor steps in place of those whose weights it holds.
4. A step stops waiting for the missing ones at the 20th repeated call of a given optimizer, or at
   the first repeated call of a successor.
5. If a wrapper such as Lookahead made the last call, the step ends when its own `step` returns.

Every rank applies the rules to its own optimizers, without communication.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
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

_MAX_REPEATS = 20
"""See rule 4."""
_PLAIN_WRAPPERS = ("accelerate.", "lightning", "pytorch_lightning.")
"""The packages whose optimizer wrappers never move a weight, so that rule 5 can ignore them."""

_ParamIds = frozenset[int]
"""The ids of an optimizer's parameters."""
_Key = int | _ParamIds
"""Names an optimizer by its index if given, else by its weights, as a loop may rebuild it."""

_watchers: WeakSet["StepWatcher"] = WeakSet()


class StepWatcher:
    """Watches the calls of every optimizer, and reports one model's steps to `listener`."""

    def __init__(
        self,
        adapter: Adapter,
        given: Sequence[Any],
        listener: Listener,
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        """It listens until `adapter` disconnects. `prepare` runs before each optimizer's step."""
        self.given, self._listener, self._prepare = given, listener, prepare
        self._modules = adapter.modules
        self._successors: WeakSet[Optimizer] = WeakSet()
        self._auxiliary: set[_ParamIds] = set()
        self._steps = self._most_calls_in_a_step = 0
        self._autograd_counter = optimizer_state.autograd_counter()

        # The present step: the main optimizers that it waits for, and those that have stepped.
        self._awaited: dict[_Key, _ParamIds] = dict(enumerate(map(_param_ids, given)))
        self._stepped: dict[_Key, _ParamIds] = {}
        self._calls = self._repeats = 0

        # The calls that have begun, by the optimizer's id, and what to report of the last one.
        self._running: dict[int, _ParamIds] = {}
        self._skipped: torch.Tensor | None = None
        self._idle = False

        _install_hooks(self, adapter.on_disconnect)

    @torch.compiler.disable
    def before(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        """An optimizer's `step` begins. `args` starts with the optimizer itself."""
        optimizer = self._credited_to(optimizer)
        self._running.pop(id(optimizer), None)  # left behind if its last call raised
        weights = _param_ids(optimizer)
        if optimizer not in self.optimizers and self._is_unrelated(weights):
            return
        closure = kwargs.get("closure") or (args[1:] and args[1])
        if not closure and optimizer_state.is_dummy_step(optimizer, self._autograd_counter):
            return
        self._listener.refuse_in_swap("The optimizer's step")
        refuse_graph_capture()

        self.catch_up()
        if self._key(optimizer, weights) in self._stepped:  # rule 4
            self._repeats += 1
            if self._repeats >= _MAX_REPEATS or optimizer not in self.given:
                self._end_step(late=True)

        self._prepare()
        self._listener.before_step()
        gradients = (parameter.grad for parameter in optimizer_state.parameters(optimizer))
        self._idle = not closure and all(gradient is None for gradient in gradients)
        self._running[id(optimizer)] = weights

    @torch.compiler.disable
    def after(self, optimizer: Any, *_: Any) -> None:
        """An optimizer's or a wrapper's `step` has returned."""
        optimizer = self._credited_to(optimizer)
        # A subclass's `step` that calls its parent's runs the hooks twice. Only the first counts.
        weights = self._running.pop(id(optimizer), None)
        if weights is not None and self._awaited:
            self._record_call(optimizer, weights)
        if not self._awaited and not _inside_a_wrapper():  # rules 3 and 5
            self._end_step(late=False)

    def _record_call(self, optimizer: Any, weights: _ParamIds) -> None:
        # GradScaler calls a fused optimizer even after an overflow, and has it do nothing. A flag
        # on a GPU is passed on unread, since reading it would wait for the device.
        found_inf: Any = getattr(optimizer, "found_inf", None)
        self._skipped = None if getattr(found_inf, "is_cpu", True) else found_inf
        if self._skipped is None and found_inf:
            return
        self._calls += 1

        if optimizer not in self.given:  # rule 2
            may_succeed = self._steps >= 2 or weights > _param_ids(*self.given)
            if not may_succeed or weights in self._auxiliary:
                self._auxiliary.add(weights)
                return
            self._successors.add(optimizer)

        key = self._key(optimizer, weights)  # rule 3
        self._stepped[key] = weights
        if key in self._awaited:
            del self._awaited[key]
        else:
            self._awaited = {k: held for k, held in self._awaited.items() if not held <= weights}

    def _end_step(self, *, late: bool) -> None:
        """`late` means that the user's loop has run since this step's last optimizer call."""
        self._awaited, self._stepped = self._stepped, {}
        self._steps += 1
        self._most_calls_in_a_step = max(self._most_calls_in_a_step, self._calls)
        self._calls = self._repeats = 0
        self._running.clear()  # an optimizer that wraps this one must not start the next step
        self._autograd_counter = optimizer_state.autograd_counter()
        if late:
            self._listener.check_weights()  # the loop may have loaded other weights meanwhile
        self._listener.after_step(self._skipped, idle=self._idle)

    def catch_up(self) -> None:
        """End a step that waits only for a wrapper. Its first call began before it was hooked."""
        if not self._awaited:
            self._end_step(late=True)

    def check(self) -> None:
        """Raise if the present step has already taken more calls than two ordinary ones."""
        if self._calls <= 2 * self._most_calls_in_a_step + 1:
            return
        given = _param_ids(*self.given)
        critic_warms_up = not self._steps and all(map(given.isdisjoint, self._auxiliary))
        if not critic_warms_up:
            raise UsageError(
                f"Optimizers have made {self._calls} steps while one that `attach` was given made "
                f"none, so the average has missed them. Detach, and attach with the optimizers "
                f"that train the model. `bema.state_dict()` carries the average over."
            )

    def loaded(self, optimizer: Optimizer) -> None:
        """A given optimizer's `load_state_dict` has returned."""
        if optimizer_state.has_trained(optimizer):
            self._listener.optimizer_restored()

    @property
    def optimizers(self) -> list[Any]:
        """The main optimizers (rule 1)."""
        return [*self.given, *self._successors]

    def weights(self) -> _ParamIds:
        """The parameters that any of the model's optimizers holds."""
        return _param_ids(*self.optimizers).union(*self._auxiliary)

    def is_schedule_free(self) -> bool:
        return any(map(optimizer_state.is_schedule_free, self.optimizers))

    def _key(self, optimizer: Any, weights: _ParamIds) -> _Key:
        return self.given.index(optimizer) if optimizer in self.given else weights

    def _credited_to(self, optimizer: Any) -> Any:
        """`optimizer`, or the given wrapper that holds it: SAM steps its inner one directly."""
        if optimizer in self.given:
            return optimizer
        for wrapper in self.given:
            holds_it = any(optimizer is value for value in vars(wrapper).values())
            if holds_it and not _inside_a_wrapper():
                return wrapper
        return optimizer

    def _is_unrelated(self, weights: _ParamIds) -> bool:
        """Whether an optimizer is another model's, or fine-tunes the weights inside a swap."""
        ours = (id(p) for module in self._modules for p in module.parameters())
        return self._listener.in_swap or weights.isdisjoint(ours)


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "The optimizer's step is being captured in a CUDA graph, whose replays would not "
            "update the average. Capture only the forward and backward pass."
        )


def _param_ids(*optimizers: Optimizer) -> _ParamIds:
    return frozenset(id(p) for each in optimizers for p in optimizer_state.parameters(each))


def _install_hooks(watcher: StepWatcher, undo: ExitStack) -> None:
    for optimizer in watcher.given:
        # Hooks are safer than replacing `optimizer.step`, which LR schedulers and Accelerate do
        # too. They also keep the watcher alive for as long as the optimizer.
        if _has_hooks(optimizer):
            undo.enter_context(optimizer.register_step_pre_hook(watcher.before))
            undo.enter_context(optimizer.register_step_post_hook(watcher.after))
            undo.enter_context(optimizer.register_load_state_dict_post_hook(watcher.loaded))
        else:
            _replace_step(optimizer, _step_with_hooks)
    _install_global_hooks()
    _watchers.add(watcher)
    undo.callback(_watchers.discard, watcher)


@functools.cache
def _install_global_hooks() -> None:
    """torch's global hooks report the calls of the optimizers that `attach` was not given."""
    register_optimizer_step_pre_hook(functools.partial(_notify, "before"))
    register_optimizer_step_post_hook(functools.partial(_notify, "after"))


@torch.compiler.disable
def _notify(event: str, optimizer: Any, *call: Any) -> None:
    for watcher in list(_watchers):
        has_own_hook = optimizer in watcher.given and _has_hooks(optimizer)
        if not has_own_hook:
            getattr(watcher, event)(optimizer, *call)


def _has_hooks(optimizer: Any) -> bool:
    """Whether `step` calls torch's hooks. That takes `Optimizer.__init__`, which wrappers skip."""
    return isinstance(optimizer, Optimizer) and "_zero_grad_profile_name" in vars(optimizer)


def _inside_a_wrapper() -> bool:
    """Whether the `step` of something like an optimizer is running, and may yet move weights.

    An optimizer does not refer to its wrappers, so they are looked for on the call stack. If the
    outermost has no hooks, its `step` is replaced, so that its later returns are seen.
    """
    wrappers = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_name != "step" or not code.co_argcount:
            continue
        caller = frame.f_locals.get(code.co_varnames[0])  # its `self`
        is_optimizer = all(hasattr(caller, name) for name in ("step", "param_groups", "__dict__"))
        if is_optimizer and not type(caller).__module__.startswith(_PLAIN_WRAPPERS):
            wrappers.append(caller)
    if wrappers and not _has_hooks(wrappers[-1]):
        _replace_step(wrappers[-1], _wrapper_step)
    return bool(wrappers)


def _replace_step(optimizer: Any, step: Callable[..., Any]) -> None:
    """Bind `step` as a method, not a closure, so that a deep copy of the optimizer steps itself."""
    if "_unwatched_step" not in vars(optimizer):
        optimizer._unwatched_step = optimizer.step
        optimizer.step = MethodType(step, optimizer)


def _step_with_hooks(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces the `step` of a given optimizer that has no hooks."""
    _notify("before", optimizer, (optimizer, *args), kwargs)
    result = optimizer._unwatched_step(*args, **kwargs)
    _notify("after", optimizer)
    return result


def _wrapper_step(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces the `step` of a wrapper that `attach` was not given, for rule 5."""
    for watcher in list(_watchers):
        watcher.catch_up()
    result = wrapper._unwatched_step(*args, **kwargs)
    _notify("after", wrapper)
    return result


# Without this mark, the wrapper's LR scheduler would warn that its replacement of `step` is gone.
vars(_wrapper_step)["_wrapped_by_lr_sched"] = True
