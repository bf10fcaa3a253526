"""What the hook does when its engine steps, saves or loads."""

import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from scale_bema.averaging.average_set import Progress
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.state import AverageState
from scale_bema.checkpoint import atomic
from scale_bema.checkpoint.saver import Groups, Saver
from scale_bema.errors import CheckpointError
from scale_bema.hook.swap import Swap
from scale_bema.parallel import ranks
from scale_bema.run_folder import average_state
from scale_bema.sharding.adapter import Adapter

_attached: WeakValueDictionary[int, "EngineListener"] = WeakValueDictionary()
"""By the id of a module. An entry goes when both its hook and its optimizer are gone."""


def is_attached(adapter: Adapter) -> bool:
    return any(id(module) in _attached for module in adapter.modules)


class EngineListener:
    """Implements the `Listener` that adapters call."""

    def __init__(self, average: AverageState) -> None:
        self.average, self.swap, self.saver = average, Swap(average), Saver()
        self.seconds = 0.0
        self.copied_alone = False
        """Whether this is a deep copy that came with a model which its user does not hold."""
        self._uncounted = self._usually_uncounted = 0
        self.connect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Let a deep copy follow the copied optimizer, which torch has left without hooks."""
        vars(self).update(state)
        self.connect()

    def connect(self) -> None:
        adapter = self.average.adapter
        adapter.connect(self)
        for module in adapter.modules:
            _attached[id(module)] = self
            adapter.on_disconnect.callback(_attached.pop, id(module), None)

    @property
    def in_swap(self) -> bool:
        return self.swap.depth > 0

    def before_step(self) -> None:
        self.refuse_in_swap("The optimizer's step")
        started = time.perf_counter()
        self.average.before_step()
        self.seconds += time.perf_counter() - started

    def after_step(self, skipped: torch.Tensor | None = None) -> None:
        started = time.perf_counter()
        self._usually_uncounted = max(self._usually_uncounted, self._uncounted)
        self._uncounted, self.copied_alone = 0, False
        self.average.after_step(skipped)
        self.seconds += time.perf_counter() - started

    def after_uncounted_step(self) -> None:
        self._uncounted += 1
        self.average.weight_check.after_step(self.average.latest_step)

    def optimizer_restored(self) -> None:
        if not self.average.progress.step and not self.average.restarted:
            self.average.expects_load = True

    def mask_applied(self, master: int, mask: torch.Tensor) -> None:
        self.average.placement.synchronize()
        for tensors in self.average.state.values():
            tensors[master].mul_(mask.to(tensors[master].device))

    def weights_replaced(self, cause: str) -> None:
        step = self.average.progress.step
        self.average.restart(Progress(step))
        warnings.warn(f"The average starts again at step {step}, because {cause}.", stacklevel=2)

    def save(self, folder: Path, *, blocking: bool = True) -> Future[None]:
        record, tensors = self.contents()
        write = partial(average_state.replace, folder.absolute(), record)
        return self.saver.save(write, tensors, blocking=blocking)

    def contents(self) -> tuple[average_state.Record, Groups]:
        return average_state.contents(self.average, self.checked_masters())

    def checked_masters(self) -> list[torch.Tensor]:
        """The live masters. Warns if they are not the ones that the average has followed."""
        self.average.confirm_steps()
        self.warn_if_left_behind()
        if not self.in_swap:
            self.average.follow_model()
        masters = self.swap.live_masters()
        self.average.weight_check.before_read(self.average.progress.step, masters)
        return masters

    def warn_if_left_behind(self) -> None:
        if self._uncounted > 2 * self._usually_uncounted + 1:
            self._usually_uncounted = self._uncounted
            warnings.warn(
                f"Another optimizer has made {self._uncounted} steps since the one given to "
                f"`attach` made any, and the average has missed them. If it has taken that one's "
                f"place, detach and attach with it. `bema.state_dict()` carries the average over.",
                stacklevel=2,
            )
        if self.copied_alone:
            self.copied_alone = False
            warnings.warn(
                "This hook is a deep copy, which averages its own copy of the model and not the "
                "original. To fork a run, copy `(model, optimizer, bema)` in one call. To keep an "
                "average, copy `bema.state_dict()`.",
                stacklevel=2,
            )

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
        self.average.confirm_steps()
        self.average.placement.synchronize()
        places = [] if folder is None else _saved_states(folder)
        loads = [average_state.PendingState.from_folder(self.average, place) for place in places]
        yield
        step = self.average.adapter.applied_steps()
        for load in loads:
            if load.engine_step is None or step in (None, load.engine_step):
                load.apply()
                return
        found = f"the BEMA state of step {loads[-1].engine_step}" if loads else "no BEMA state"
        self.average.restart(Progress(step or 0))
        warnings.warn(
            f"The load brought {found}, so the average starts again at step {step or 0}.",
            stacklevel=2,
        )


def _pending(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.next")


def _saved_states(folder: Path) -> list[Path]:
    """The states that rank 0 finds for `folder`, the newer first."""
    return ranks.broadcast_object(
        [p for p in (_pending(folder), folder) if atomic.readable(p).exists()]
    )
