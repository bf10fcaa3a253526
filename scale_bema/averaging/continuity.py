"""Keeping an average with the weights that it belongs to.

When other weights are loaded, it starts again. A state that does not fit the weights, or a resume
that brings none, stops the job at its first step or read, since the right state may still exist.
"""

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from scale_bema.averaging import fingerprint
from scale_bema.averaging.average_set import Progress
from scale_bema.averaging.weight_check import WeightCheck
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard

if TYPE_CHECKING:
    from scale_bema.averaging.state import AverageState

NOT_LOADED = "The optimizer was restored, as in a resumed run, but the average was not."
_CURE = (
    "Call `bema.load` with the state of these weights, or `bema.restart()` to start the average "
    "again."
)


class Continuity:
    def __init__(self, average: "AverageState") -> None:
        self._average = average
        self.obstacle: str | None = None
        """Why nothing may go on until a state is loaded or the average is restarted."""
        self.fingerprint: Mapping[Shard, torch.Tensor] = {}
        """That of a loaded state, until the next step."""
        self.fits = True
        """Whether the model has had the weights of that fingerprint since its last load."""
        self.is_new = True
        """Whether the average has seen no training, no load and no restart."""
        self._idle = False
        self._check: WeightCheck | None = None
        self._set_aside: Progress | None = None
        """What held before a read found other weights. It holds again if they are put back."""

    def after_restart(self, saved: Mapping[Shard, torch.Tensor]) -> None:
        """`saved` is the fingerprint that came with a state."""
        self.obstacle = self._check = self._set_aside = None
        self.fingerprint, self.fits, self.is_new = saved, False, False
        self._idle = False
        self.after_load()

    def before_load(self, unverifiable: set[int]) -> None:
        self.fits = not self.fingerprint
        if self._check:
            self._check.before_load(unverifiable)

    def after_load(self, *, roughly: bool = False) -> None:
        """The weights may be restored after the state, so only a match is final."""
        if not self.fits:
            adapter = self._average.adapter
            taken = fingerprint.take(adapter.shards, adapter.masters()) if self.fingerprint else []
            roughly = roughly or self._may_jump()
            self.fits = fingerprint.matches(taken, self.fingerprint, roughly=roughly)

    def before_step(self) -> None:
        self.require_state()
        self.require_fit()
        self._put_back()
        self.fingerprint = {}
        if self._check and (cause := self._check.before_step(self._average.progress.step)):
            self.start_again(cause)

    def watch(self) -> None:
        """Check the weights from here on, if the average has started."""
        progress = self._average.progress
        if self._check is None and progress.origin is not None:
            self._check = WeightCheck(self._average.adapter, progress.step)

    def accept_change(self) -> None:
        """After a change of the weights that the state has had too."""
        if self._check is not None:
            self._check = None
            self.watch()

    def after_step(self, *, idle: bool) -> None:
        self.is_new, self._idle = self.is_new and idle, idle
        if self._average.progress.origin is None:
            self._check = None
        elif self._check:
            self._check.after_step(self._average.latest_step)

    def before_read(self) -> str | None:
        """If the weights are others, let reads see no average, and return the cause."""
        self.after_load()
        self._put_back()
        step = self._average.progress.step
        cause = self._check.before_read(step, may_jump=self._may_jump()) if self._check else None
        if cause:
            self._hide()
        return cause

    def agree(self) -> None:
        """Take the latest start of any rank's, since a load may reach only some. A collective."""
        progress, keys = self._average.progress, [m.key for m in self._average.averages.methods]
        has_no_say = self._idle and self._set_aside is None  # a rank may never get a gradient
        unstarted = -math.inf if has_no_say else math.inf
        latest = ranks.all_reduce_max([progress.origins.get(key, unstarted) for key in keys])
        origins = {key: int(at) for key, at in zip(keys, latest, strict=True) if math.isfinite(at)}
        if origins:
            progress.origins = origins
        elif progress.origins:
            self._hide()

    def require_state(self) -> None:
        if self.obstacle:
            raise CheckpointError(f"{self.obstacle} {_CURE}")

    def require_fit(self) -> None:
        self.after_load()
        if not self.fits:
            raise CheckpointError(
                f"The BEMA state of step {self._average.progress.step} was saved with other "
                f"weights than the model has now: it is from another step or run. {_CURE}"
            )

    def start_again(self, cause: str) -> None:
        self._put_back()
        if self._average.progress.origin is not None:
            self._average.restart(Progress(self._average.latest_step))
            self.announce(cause)

    def announce(self, cause: str) -> None:
        step = self._average.progress.step
        warnings.warn(f"The average starts again at step {step}, because {cause}.", stacklevel=2)

    def _may_jump(self) -> bool:
        watcher = self._average.adapter.step_watcher
        return watcher is not None and watcher.is_schedule_free()

    def _hide(self) -> None:
        progress = self._set_aside = self._average.progress
        self._average.progress = Progress(progress.step, run=progress.run)

    def _put_back(self) -> None:
        if self._set_aside is not None:
            self._average.progress, self._set_aside = self._set_aside, None
