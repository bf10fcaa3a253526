"""What the hook does when its engine steps, saves or loads."""

import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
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
from scale_bema.hook.swap import Swap, WeightCaches
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import local

# JOINED hook.load_hooks:
# Hearing of `load_state_dict`, on a model or on any of its layers.


def watch_loads(adapter: Adapter, before: Callable[..., None], after: Callable[..., None]) -> None:
    """Call one method before each layer's load, and another after that of a whole model."""
    undo = adapter.on_disconnect.enter_context
    for module in adapter.modules:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                undo(layer.register_load_state_dict_pre_hook(_Hook(before)))
        undo(module.register_load_state_dict_post_hook(_Hook(after)))


def unverifiable(
    layer: nn.Module, state: Mapping[str, Any], prefix: str, *, sharded: bool
) -> set[int]:
    """The parameters of which this rank cannot tell whether the coming load changes them.

    Other ranks hold parts of them, or DCP has already read into them.
    """
    return {
        id(parameter)
        for name, parameter in layer.named_parameters(recurse=False)
        if isinstance(values := state.get(prefix + name), torch.Tensor)
        and (sharded or local(values).data_ptr() == local(parameter).data_ptr())
    }


class _Hook:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = WeakMethod(method)

    def __call__(self, *args: Any) -> None:
        if method := self._method():
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a call that does nothing and needs no scale_bema."""
        return functools.partial, (logging.root.log, logging.NOTSET, "")


# JOINED hook.listener:
# What the hook does when its engine steps, saves or loads.

_attached: WeakValueDictionary[int, "EngineListener"] = WeakValueDictionary()
"""By the id of a module. An entry goes when both its hook and its optimizer are gone."""


def is_attached(adapter: Adapter) -> bool:
    return any(id(module) in _attached for module in adapter.modules)


class EngineListener:
    """Implements the `Listener` that adapters call."""

    def __init__(self, average: AverageState, *, sharded: bool) -> None:
        self._sharded = sharded
        self.average, self.swap, self.saver = average, Swap(average), Saver()
        self.seconds = 0.0
        self.copied_alone = False
        """Whether this is a deep copy that came with a model which its user does not hold."""
        self.connect()
        self._watch_loads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Let a deep copy follow the copied optimizer, which torch has left without hooks."""
        vars(self).update(state, _watches_loads=False)  # the model may be only half copied yet
        self.connect()

    def connect(self) -> None:
        adapter = self.average.adapter
        adapter.connect(self)
        for module in adapter.modules:
            _attached[id(module)] = self
            adapter.on_disconnect.callback(_attached.pop, id(module), None)

    def _watch_loads(self) -> None:
        watch_loads(self.average.adapter, self._before_load, self._after_load)
        self._watches_loads = True

    @property
    def in_swap(self) -> bool:
        return self.swap.depth > 0

    def before_step(self) -> None:
        self.refuse_in_swap("The optimizer's step")
        started = time.perf_counter()
        if not self._watches_loads:
            self._watch_loads()
        self.average.before_step()
        self.seconds += time.perf_counter() - started

    def after_step(self, skipped: torch.Tensor | None = None, *, idle: bool = False) -> None:
        started = time.perf_counter()
        self.copied_alone = False
        self.average.after_step(skipped, idle=idle)
        self.seconds += time.perf_counter() - started

    def check_weights(self) -> None:
        self.average.continuity.before_step()

    def catch_up(self) -> None:
        """Count the steps that a wrapper or a loss scaler has left open. It may wait."""
        if watcher := self.average.adapter.step_watcher:
            watcher.catch_up()
        self.average.confirm_steps()

    def _before_load(
        self, layer: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any
    ) -> None:
        if not self.in_swap:
            self.catch_up()
            with suppress(UsageError):  # the engine has offloaded its masters, which stay the same
                blind = unverifiable(layer, state, prefix, sharded=self._sharded)
                self.average.continuity.before_load(blind)

    def _after_load(self, *_: Any) -> None:
        if not self.in_swap:
            with suppress(UsageError):
                self.average.continuity.after_load()

    def optimizer_restored(self) -> None:
        if self.average.continuity.is_new:
            self.average.continuity.obstacle = NOT_LOADED

    def mask_applied(self, master: int, mask: torch.Tensor) -> None:
        self.average.placement.synchronize()
        for tensors in self.average.state.values():
            tensors[master].mul_(mask.to(tensors[master].device))
        self.average.continuity.accept_change()

    def weights_replaced(self, cause: str) -> None:
        self.average.continuity.start_again(cause)

    def save(self, folder: Path, *, blocking: bool = True) -> Future[None]:
        record, tensors = self.contents()
        write = partial(saved_state.replace, folder.absolute(), record)
        return self.saver.save(write, tensors, blocking=blocking)

    def contents(self) -> tuple[saved_state.Record, Groups]:
        self.verify(saving=True)
        return saved_state.contents(self.average, self.swap.live_masters())

    def verify(self, *, saving: bool = False) -> None:
        """Before a read or a save, make sure that the average is of these weights. A collective."""
        self.catch_up()
        if self.in_swap:
            return
        continuity, watcher = self.average.continuity, self.average.adapter.step_watcher
        with ranks.raise_on_all_ranks(action="Checking the weights"):
            cause = self.look_at_model()
            continuity.require_state()
            if not saving:  # a loaded state keeps its fingerprint, and so needs no weights for that
                continuity.require_fit()
            if watcher:
                watcher.check()
        continuity.agree()
        if cause:
            continuity.announce(cause)

    def look_at_model(self) -> str | None:
        """The part of `verify` that needs no other rank. Returns why the average starts again."""
        self.average.follow_model()
        return self.average.continuity.before_read()

    def weight_caches(self) -> WeightCaches:
        return WeightCaches(self.average.adapter.modules, sharded=self._sharded)

    def refuse_in_swap(self, action: str) -> None:
        self.swap.refuse(action)

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        # The state goes first, so that no complete checkpoint lacks it. Where it replaces another,
        # both stay until the engine has finished, and a load takes the one that fits the weights.
        self.saver.wait()
        replacing = bool(_saved_states(folder))
        self.save(_pending(folder) if replacing else folder)
        with self.swap.swapped_in(LIVE):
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
        loads = [saved_state.PendingState.from_folder(self.average, place) for place in places]
        yield
        step = self.average.adapter.applied_steps()
        for load in loads:
            if load.engine_step is None or step in (None, load.engine_step):
                load.apply()
                return
        continuity = self.average.continuity
        is_resume = folder is not None and continuity.is_new
        self.average.restart(Progress(step or 0))
        found = f"the BEMA state of step {loads[-1].engine_step}" if loads else "no BEMA state"
        if loads or (is_resume and (step or 0) > self.average.averages.main.update_after):
            continuity.obstacle = f"The checkpoint of step {step} has {found}."
        elif not is_resume:
            continuity.announce(f"the load brought {found}")

    def find_saved_state(self) -> None:
        """For an `attach` that follows a resume. `load` or `restart` may overrule a failure."""
        average, step = self.average, self.average.progress.step
        if not ranks.all_reduce_max([average.adapter.seems_resumed()])[0]:
            return
        try:
            if folder := ranks.broadcast_object(average.adapter.saved_state()):
                with self.loading(folder):
                    return
        except CheckpointError as error:
            average.continuity.obstacle = str(error)
            return
        if not 0 < step <= average.averages.main.update_after:
            average.continuity.obstacle = NOT_LOADED


def _pending(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.next")


def _saved_states(folder: Path) -> list[Path]:
    """The states that rank 0 finds for `folder`, the newer first."""
    return ranks.broadcast_object(
        [p for p in (_pending(folder), folder) if atomic.readable(p).exists()]
    )
