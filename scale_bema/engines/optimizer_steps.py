"""The step signal of torch optimizers. Three rules say what a step is:

1. It ends when each optimizer of the step before has stepped, and any wrapper has returned.
2. An optimizer that `attach` was not given counts if it first steps after the second step, or has
   the given ones' weights and more. Others take turns with them, as a critic's or an inner loop's.
3. A step waits no longer for the others when a given optimizer has repeated itself `_PATIENCE`
   times in it, or when a new one repeats itself at all.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer

from scale_bema.engines import optimizer_hooks, optimizer_state
from scale_bema.errors import UnsupportedError, UsageError
from scale_bema.sharding.adapter import Adapter, Listener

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
        self._autograd_mark = optimizer_state.autograd_mark()
        adapter.step_watcher = self
        optimizer_hooks.connect(self, adapter.on_disconnect)

    @property
    def optimizers(self) -> list[Any]:
        return [*self.given, *self._successors]

    def is_schedule_free(self) -> bool:
        return any(map(optimizer_state.is_schedule_free, self.optimizers))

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
        if not closure and optimizer_state.is_dummy_step(optimizer, self._autograd_mark):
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
        self._idle = not closure and not optimizer_state.has_gradients(optimizer)
        self._running[id(optimizer)] = weights

    @torch.compiler.disable
    def after(self, optimizer: Any, *_: Any) -> None:
        optimizer = self._stands_for(optimizer)
        # A subclass's `step` that calls its parent's runs the hooks twice.
        weights = self._running.pop(id(optimizer), None)
        if weights is not None and self._awaited:
            self._note_step(optimizer, weights)
        if not self._awaited and not optimizer_hooks.inside_a_wrapper():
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
        self._autograd_mark = optimizer_state.autograd_mark()
        if late:
            self._listener.check_weights()
        self._listener.after_step(self._skipped, idle=self._idle)

    def _stands_for(self, optimizer: Any) -> Any:
        """A given wrapper, if the loop steps its inner optimizer by another way, as under SAM."""
        for wrapper in () if optimizer in self.given else self.given:
            holds_it = any(optimizer is value for value in vars(wrapper).values())
            if holds_it and not optimizer_hooks.inside_a_wrapper():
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
        if optimizer_state.has_trained(optimizer):
            self._listener.optimizer_restored()


def _weights(optimizer: Optimizer) -> Weights:
    return frozenset(map(id, optimizer_state.parameters(optimizer)))
