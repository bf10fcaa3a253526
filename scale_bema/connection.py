"""The hook as its engine sees it."""

import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from scale_bema.averaging.average import Average
from scale_bema.averaging.family import Progress
from scale_bema.averaging.methods import LIVE
from scale_bema.averaging.swap import Swap
from scale_bema.checkpoint import atomic, bema_state
from scale_bema.parallel import ranks


class Connection:
    """An `adapter.Listener`."""

    def __init__(self, average: Average) -> None:
        self.average, self.swap = average, Swap(average)
        self.seconds = 0.0

    def before_step(self) -> None:
        self.refuse_in_swap("The optimizer's step")
        started = time.perf_counter()
        self.average.before_step()
        self.seconds += time.perf_counter() - started

    def after_step(self) -> None:
        started = time.perf_counter()
        self.average.after_step()
        self.seconds += time.perf_counter() - started

    def refuse_in_swap(self, action: str) -> None:
        self.swap.refuse(action)

    def live(self) -> AbstractContextManager[None]:
        return self.swap.showing(LIVE)

    def save(self, folder: Path) -> None:
        bema_state.save(self.average, folder)

    @contextmanager
    def loading(self, folder: Path | None) -> Iterator[None]:
        self.refuse_in_swap("Loading a checkpoint")
        self.average.residence.drain()
        load = None
        if ranks.from_first(folder is not None and atomic.readable(folder).exists()):
            assert folder is not None
            load = bema_state.Load(self.average, folder)
        yield
        step = self.average.adapter.applied_steps()
        if load is not None and (load.engine_step is None or step in (None, load.engine_step)):
            load.apply()
            return
        found = "no BEMA state" if load is None else f"the BEMA state of step {load.engine_step}"
        self.average.restart(Progress(step or 0))
        warnings.warn(
            f"The load brought {found}, so the average starts again at step {step or 0}.",
            stacklevel=2,
        )

    def release(self) -> None:
        """Free the state, even if a wrapper that could not be removed still refers to it."""
        self.average.residence.drain()
        self.average.state.clear()
