"""What the hook does when its engine steps, saves or loads.

`EngineListener` ties together the parts of one hook: the `AverageState`, its `Swap` and its saver.
The engine's adapter calls it from one side, and the methods of `BEMA` from the other.
"""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

import torch
from torch import nn

from scale_bema.averaging.average_set import Progress
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.continuity import NOT_LOADED
from scale_bema.averaging.state import AverageState
from scale_bema.checkpoint import atomic
from scale_bema.checkpoint.saver import Groups, Saver
from scale_bema.errors import CheckpointError, UsageError
from scale_bema.hook import saved_state
from scale_bema.hook.swap import Swap
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import local_tensor

_attached: WeakValueDictionary[int, "EngineListener"] = WeakValueDictionary()
"""The listener of each model, by the module's id. It lives as long as the optimizer or hook."""


def is_attached(adapter: Adapter) -> bool:
    return any(id(module) in _attached for module in adapter.modules)


class EngineListener:
    """The `Listener` that an adapter calls. That protocol says when each event comes."""

    def __init__(self, average: AverageState, *, sharded: bool) -> None:
        self.average, self.sharded = average, sharded
        self.swap, self.saver = Swap(average, sharded=sharded), Saver()
        self.seconds = 0.0
        """The host time spent in `before_step` and `after_step`."""
        self._connect()
        self._watch_loads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Let a deep copy follow the copied optimizer, which torch has left without hooks."""
        vars(self).update(state, _watches_loads=False)  # the model may be only half copied yet
        self._connect()

    def _connect(self) -> None:
        adapter = self.average.adapter
        adapter.connect(self)
        for module in adapter.modules:
            _attached[id(module)] = self
            adapter.on_disconnect.callback(_attached.pop, id(module), None)

    # The optimizer's step

    def before_step(self) -> None:
        self.refuse_in_swap("The optimizer's step")
        started = time.perf_counter()
        if not self._watches_loads:
            self._watch_loads()
        self.average.before_step()
        self.seconds += time.perf_counter() - started

    def after_step(self, skipped: torch.Tensor | None = None, *, idle: bool = False) -> None:
        started = time.perf_counter()
        self.swap.copied_without_model = False
        self.average.after_step(skipped, idle=idle)
        self.seconds += time.perf_counter() - started

    def catch_up(self) -> None:
        """Count the steps that a wrapper or a loss scaler has left open. It may wait."""
        if watcher := self.average.adapter.step_watcher:
            watcher.catch_up()
        self.average.confirm_steps()

    @property
    def in_swap(self) -> bool:
        return self.swap.depth > 0

    def refuse_in_swap(self, action: str) -> None:
        self.swap.refuse(action)

    # Changes of the weights between two steps

    def check_weights(self) -> None:
        self.average.continuity.before_step()

    def _watch_loads(self) -> None:
        """Hear of `load_state_dict`, on the model or on any of its layers."""
        adapter = self.average.adapter
        undo = adapter.on_disconnect.enter_context
        for module in adapter.modules:
            for layer in module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    undo(layer.register_load_state_dict_pre_hook(_WeakHook(self._before_load)))
            undo(module.register_load_state_dict_post_hook(_WeakHook(self._after_load)))
        self._watches_loads = True

    def _before_load(
        self, layer: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any
    ) -> None:
        if self.in_swap:
            return
        self.catch_up()
        # This rank cannot tell whether the load changes a parameter of which other ranks hold
        # parts, or one that `torch.distributed.checkpoint` has already read into.
        unverifiable = {
            id(parameter)
            for name, parameter in layer.named_parameters(recurse=False)
            if isinstance(values := state.get(prefix + name), torch.Tensor)
            and (
                self.sharded
                or local_tensor(values).data_ptr() == local_tensor(parameter).data_ptr()
            )
        }
        with suppress(UsageError):  # the engine has offloaded its masters, which stay the same
            self.average.continuity.before_load(unverifiable)

    def _after_load(self, *_: Any) -> None:
        if not self.in_swap:
            with suppress(UsageError):
                self.average.continuity.compare_with_sample()

    def optimizer_restored(self) -> None:
        if self.average.continuity.is_new:
            self.average.continuity.stop_reason = NOT_LOADED

    def mask_applied(self, master: int, mask: torch.Tensor) -> None:
        self.average.placement.synchronize()
        for tensors in self.average.state.values():
            tensors[master].mul_(mask.to(tensors[master].device))
        self.average.continuity.accept_change()

    def weights_replaced(self, cause: str) -> None:
        self.average.continuity.start_again(cause)

    def verify(self, *, saving: bool = False) -> None:
        """Before a read or a save, make sure that the average is of these weights. A collective."""
        self.catch_up()
        if self.in_swap:
            return
        continuity, watcher = self.average.continuity, self.average.adapter.step_watcher
        with ranks.raise_on_all_ranks(action="Checking the weights"):
            cause = self.verify_locally()
            continuity.raise_if_stopped()
            if not saving:  # a loaded state is saved again with the weight sample that it came with
                continuity.require_matching_weights()
            if watcher:
                watcher.check()
        continuity.agree_on_origins()
        if cause:
            continuity.warn_of_restart(cause)

    def verify_locally(self) -> str | None:
        """The part of `verify` that needs no other rank. Returns why the average starts again."""
        self.average.follow_model()
        return self.average.continuity.before_read()

    # Checkpoints

    def save(self, folder: Path, *, blocking: bool = True) -> Future[None]:
        record, tensors = self.contents()
        write = functools.partial(saved_state.replace_folder, folder.absolute(), record)
        return self.saver.save(write, tensors, blocking=blocking)

    def contents(self) -> tuple[saved_state.Record, Groups]:
        """What `saved_state.write` stores of the present step. A collective."""
        self.verify(saving=True)
        average, thetas = self.average, self.swap.live_masters()
        with ranks.raise_on_all_ranks(CheckpointError, "Reading the average"):
            names = average.averages.started(average.progress)
            tensors = saved_state.groups(average, names, thetas, writable=False)
        return saved_state.Record.of(average, average.adapter.applied_steps()), tensors

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        # The state goes first, so that no complete checkpoint lacks it. Where it replaces another,
        # both stay until the engine has finished, and a load takes the one that fits the weights.
        self.saver.wait()
        replacing = bool(_saved_states(folder))
        self.save(_pending(folder) if replacing else folder)
        with self.swap.with_weights(LIVE):
            yield
        with ranks.raise_on_all_ranks(CheckpointError, f"Writing {folder}"):
            if replacing and ranks.rank() == 0:
                atomic.promote(_pending(folder), folder)

    @contextmanager
    def loading(self, folder: Path | None) -> Iterator[None]:
        self.refuse_in_swap("Loading a checkpoint")
        self.saver.wait()
        self.catch_up()
        self.average.placement.synchronize()
        places = [] if folder is None else _saved_states(folder)
        # Checked before the engine's load, so that a bad state leaves the model as it was.
        loads = [saved_state.PendingState.from_folder(self.average, place) for place in places]
        yield
        step = self.average.adapter.applied_steps()
        for load in loads:
            if load.engine_step is None or step in (None, load.engine_step):
                load.apply()
                return
        # No state fits. The next step fails if the state is of another step, or if a resume past
        # `update_after` has none. Otherwise a new average starts.
        continuity = self.average.continuity
        is_resume = folder is not None and continuity.is_new
        self.average.restart(Progress(step or 0))
        found = f"the BEMA state of step {loads[-1].engine_step}" if loads else "no BEMA state"
        if loads or (is_resume and (step or 0) > self.average.averages.main.update_after):
            continuity.stop_reason = f"The checkpoint of step {step} has {found}."
        elif not is_resume:
            continuity.warn_of_restart(f"the load brought {found}")

    def find_saved_state(self) -> None:
        """If the engine resumed before `attach`, load the state from the same checkpoint.

        A failure only stops the next step, so that the user can still call `load` or `restart`.
        """
        average, step = self.average, self.average.progress.step
        if not ranks.all_reduce_max([average.adapter.seems_resumed()])[0]:
            return
        try:
            if folder := ranks.broadcast_object(average.adapter.saved_state()):
                with self.loading(folder):
                    return
        except CheckpointError as error:
            average.continuity.stop_reason = str(error)
            return
        if not 0 < step <= average.averages.main.update_after:
            average.continuity.stop_reason = NOT_LOADED


class _WeakHook:
    """Calls a method without keeping its object alive through the model."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = WeakMethod(method)

    def __call__(self, *args: Any) -> None:
        if method := self._method():
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a call that does nothing and needs no scale_bema."""
        # Logging at level 0 is a picklable no-op that takes any arguments.
        return functools.partial, (logging.root.log, logging.NOTSET, "")


def _pending(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.next")


def _saved_states(folder: Path) -> list[Path]:
    """The states that rank 0 finds for `folder`, the newer first."""
    return ranks.broadcast_object(
        [p for p in (_pending(folder), folder) if atomic.readable(p).exists()]
    )
