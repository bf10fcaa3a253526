"""Keeping an average with the weights that it belongs to.

When other weights are loaded into the model, or training is rolled back, the average starts again.
A loaded state that does not fit the weights, or a resume that brings no state, stops the job at its
first step or read instead, since the right state may still exist.
"""

import math
import warnings
from collections import OrderedDict, deque
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.linalg import norm

from scale_bema.averaging import weight_sample
from scale_bema.averaging.average_set import Progress
from scale_bema.averaging.placement import HostCopy
from scale_bema.errors import CheckpointError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import Shard

if TYPE_CHECKING:
    from scale_bema.averaging.state import AverageState


NOT_LOADED = "The optimizer was restored, as in a resumed run, but the average was not."
_REMEDY = (
    "Call `bema.load` with the state of these weights, or `bema.restart()` to start the average "
    "again."
)


_TENSORS, _ELEMENTS = 8, 64
"""How many tensors are watched on each rank, and how many elements of each."""
_HISTORY = 240_000
"""How many hashes of earlier values are kept, at three for each tensor and step."""
_SETTLING_STEPS = 3
"""The steps to observe before a move can count as unusually large."""

Sample = np.ndarray


class Continuity:
    """Decides whether a rank's average may go on, must start again, or must stop the job."""

    def __init__(self, average: "AverageState") -> None:
        self._average = average
        self.stop_reason: str | None = None
        """Why steps and reads raise until a state is loaded or the average is restarted."""
        self.saved_sample: Mapping[Shard, torch.Tensor] = {}
        """The weight sample that came with a loaded state. It is dropped at the next step."""
        self.matches_sample = True
        """Whether the model has had the weights of `saved_sample` since it was last loaded."""
        self.is_new = True
        """Whether the average has seen no training, no load and no restart."""
        self._idle = False
        """Whether the last step had no gradients on this rank."""
        self._check: _WeightCheck | None = None
        self._set_aside: Progress | None = None
        """The progress from before a read found other weights. It returns if the weights do."""

    def after_restart(self, saved_sample: Mapping[Shard, torch.Tensor]) -> None:
        self.stop_reason = self._check = self._set_aside = None
        self.saved_sample = saved_sample
        self.matches_sample = self.is_new = self._idle = False
        self.compare_with_sample()

    def before_load(self, unverifiable: set[int]) -> None:
        """A layer's `load_state_dict` is about to run."""
        self.matches_sample = not self.saved_sample
        if self._check:
            self._check.before_load(unverifiable)

    def compare_with_sample(self, *, roughly: bool = False) -> None:
        """A mismatch is checked again later, since the weights may be loaded after the state."""
        if not self.matches_sample:
            shards, masters = self._average.adapter.shards, self._average.adapter.masters
            taken = weight_sample.take(shards, masters()) if self.saved_sample else []
            roughly = roughly or self._may_jump()
            self.matches_sample = weight_sample.matches(taken, self.saved_sample, roughly=roughly)

    def before_step(self) -> None:
        """Raise if the state does not fit the weights. Start again if they were replaced."""
        self.raise_if_stopped()
        self.require_matching_weights()
        self._resume_average()
        self.saved_sample = {}
        if self._check and (cause := self._check.before_step(self._average.progress.step)):
            self.start_again(cause)

    def watch(self) -> None:
        """Check the weights from here on, if the average has started."""
        progress = self._average.progress
        if self._check is None and progress.origin is not None:
            self._check = _WeightCheck(self._average.adapter, progress.step)

    def accept_change(self) -> None:
        """Raise no alarm for a change that was made to the weights and to the state alike."""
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
        """If the weights were replaced, hide the average from reads and return the cause."""
        self.compare_with_sample()
        self._resume_average()
        step = self._average.progress.step
        cause = self._check.before_read(step, may_jump=self._may_jump()) if self._check else None
        if cause:
            self._suspend_average()
        return cause

    def agree_on_origins(self) -> None:
        """Start each average on all ranks at the latest step at which any rank started it.

        A load may change the shards of only some ranks. A collective.
        """
        progress, keys = self._average.progress, [m.key for m in self._average.averages.methods]
        # A rank that has not started holds back the others, unless it just gets no gradients.
        abstains = self._idle and self._set_aside is None
        unstarted = -math.inf if abstains else math.inf
        latest = ranks.all_reduce_max([progress.origins.get(key, unstarted) for key in keys])
        origins = {key: int(at) for key, at in zip(keys, latest, strict=True) if math.isfinite(at)}
        if origins:
            progress.origins = origins
        elif progress.origins:
            self._suspend_average()

    def raise_if_stopped(self) -> None:
        if self.stop_reason:
            raise CheckpointError(f"{self.stop_reason} {_REMEDY}")

    def require_matching_weights(self) -> None:
        self.compare_with_sample()
        if not self.matches_sample:
            raise CheckpointError(
                f"The BEMA state of step {self._average.progress.step} was saved with other "
                f"weights than the model has now: it is from another step or run. {_REMEDY}"
            )

    def start_again(self, cause: str) -> None:
        self._resume_average()
        if self._average.progress.origin is not None:
            self._average.restart(Progress(self._average.latest_step))
            self.warn_of_restart(cause)

    def warn_of_restart(self, cause: str) -> None:
        step = self._average.progress.step
        warnings.warn(f"The average starts again at step {step}, because {cause}.", stacklevel=2)

    def _may_jump(self) -> bool:
        """A schedule-free optimizer moves the weights whenever it changes its mode."""
        watcher = self._average.adapter.step_watcher
        return watcher is not None and watcher.is_schedule_free()

    def _suspend_average(self) -> None:
        progress = self._set_aside = self._average.progress
        self._average.progress = Progress(progress.step, run=progress.run)

    def _resume_average(self) -> None:
        if self._set_aside is not None:
            self._average.progress, self._set_aside = self._set_aside, None


class _WeightCheck:
    """Notices from a sample of this rank's weights that they were replaced between two steps.

    They count as replaced if:

    1. a `load_state_dict` changed them (`_loaded`);
    2. a sampled tensor is back at the values of an earlier step (`_rolled_back`); or
    3. most sampled tensors jumped much further than ever before, and away from the direction in
       which they had been moving (`_jumped`).

    Rules 2 and 3 look only at tensors that were rewritten: many elements changed, to distinct
    values. Clipping and pruning do not do that. A step only starts a copy of the sample to the
    host, and looks at earlier copies that have arrived, so it never waits for the device.

    The checks return the cause as a clause, or None.
    """

    def __init__(self, adapter: Adapter, step: int) -> None:
        shards = [(i, s) for i in adapter.optimized_indices() for s in adapter.shards[i] if s.numel]
        shards = shards[:: math.ceil(len(shards) / _TENSORS) or 1]
        self._adapter, self._sampled = adapter, [(i, s, _first_row(s)) for i, s in shards]
        sizes = (min(shard.size[-1], _ELEMENTS) if shard.size else 1 for _, shard in shards)
        self._parts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        """Where each tensor lies in a sample."""
        self._copies: deque[tuple[HostCopy, int, bool]] = deque()
        """Samples on their way to the host, each with its step and whether a step made it."""
        self._steps_by_hash: OrderedDict[int, int] = OrderedDict()
        self._first = self._last = np.empty(0)
        """The samples at the start, and after the latest optimizer step."""
        self._edited: set[int] = set()
        """The sampled tensors that the loop itself has changed."""
        self._settled_at, self._largest_move = step + _SETTLING_STEPS, 0.0
        self._before_load: tuple[Sample, _LoadCheck] | None = None
        self._cause: str | None = None
        self.after_step(step)

    def after_step(self, step: int) -> None:
        self._copies.append((self._copy(), step, True))
        self._look_at_copies()

    def before_step(self, step: int) -> str | None:
        if self._before_load:
            self._cause, self._before_load = self.before_read(step), None
        self._copies.append((self._copy(), step, False))
        self._look_at_copies()
        return self._cause

    def before_read(self, step: int, *, may_jump: bool = False) -> str | None:
        """It records nothing, so weights that are put back before the next step leave no trace."""
        self._look_at_copies(wait=True)
        sample = _sample(self._copy())
        cause = self._cause or self._loaded(sample, step) or self._rolled_back(sample, step)
        return cause or (None if may_jump else self._jumped(sample, step))

    def before_load(self, unverifiable: set[int]) -> None:
        self._before_load = self._before_load or (_sample(self._copy()), _LoadCheck(self._adapter))
        self._before_load[1].unverifiable |= unverifiable

    def _copy(self) -> HostCopy:
        masters = self._adapter.some_masters(master for master, _, _ in self._sampled)
        return HostCopy([shard.view(masters[i].detach())[row] for i, shard, row in self._sampled])

    def _look_at_copies(self, *, wait: bool = False) -> None:
        while self._copies and (wait or self._copies[0][0].has_arrived()):
            copy, step, by_optimizer = self._copies.popleft()
            sample = _sample(copy)
            if not self._first.size:
                self._first = self._last = sample
            if not by_optimizer:
                if sample.tobytes() == self._last.tobytes():
                    continue
                cause = self._rolled_back(sample, step) or self._jumped(sample, step)
                self._cause = self._cause or cause
                self._edited |= self._changed(sample)
            self._remember(sample, step)
            self._last = sample if by_optimizer else self._last

    def _remember(self, sample: Sample, step: int) -> None:
        self._largest_move = max(self._largest_move, float(norm(sample - self._last)))
        # A rollback may come from a checkpoint in 16 bits.
        for stored in (sample, _rounded(sample, torch.bfloat16), _rounded(sample, torch.half)):
            self._steps_by_hash.update(dict.fromkeys(self._hashes(stored), step))
        while len(self._steps_by_hash) > _HISTORY:
            self._steps_by_hash.popitem(last=False)

    def _hashes(self, sample: Sample) -> list[int]:
        return [hash((part.start, sample[part].tobytes())) for part in self._parts]

    def _changed(self, sample: Sample) -> set[int]:
        return {i for i, part in enumerate(self._parts) if (sample[part] != self._last[part]).any()}

    def _rewritten(self, sample: Sample) -> list[int]:
        pairs = ((sample[part], self._last[part]) for part in self._parts)
        return [
            index
            for index, (now, last) in enumerate(pairs)
            if len(np.unique(now[now != last])) > max(3, len(now) / 3)
        ]

    def _loaded(self, sample: Sample, step: int) -> str | None:
        if self._before_load is None:
            return None
        before, load = self._before_load
        steps = {*map(self._steps_by_hash.get, self._hashes(sample))}
        if steps == {step} and (sample != before).any():
            return None  # an inner loop went back to where this step began
        # DCP has read into the weights by the time that it calls `load_state_dict`.
        changed = self._changed(sample) - self._edited or load.has_changed()
        return "other weights were loaded" if changed else None

    def _rolled_back(self, sample: Sample, step: int) -> str | None:
        hashes = self._hashes(sample)
        earlier = {i: self._steps_by_hash.get(hashes[i], step) for i in self._rewritten(sample)}
        for index, then in earlier.items():
            # A loop may freeze a tensor by undoing each step. One that edits a tensor may bring it
            # back by chance, so that counts only together with most others.
            is_frozen = then == step - 1 and hashes[index] in self._hashes(self._first)
            this_one = then < step and not is_frozen and index not in self._edited
            most = then < step - 1 and 2 * [*earlier.values()].count(then) > len(hashes)
            if this_one or most:
                return f"the weights went back to those of step {then}"
        return None

    def _jumped(self, sample: Sample, step: int) -> str | None:
        if step < self._settled_at or 2 * len(self._rewritten(sample)) < len(self._parts):
            return None
        drift, jump = self._last - self._first, sample - self._last
        # Lookahead's pull and an outer step go in the direction in which the weights drift.
        sideways = jump - drift * (jump @ drift) / max(drift @ drift, 1e-30)
        noise = 4 * self._largest_move + 2 * norm(self._last - _rounded(self._last, torch.bfloat16))
        is_far = norm(jump) > norm(drift) or 2 * norm(sideways) > norm(drift)
        return "the weights were overwritten" if is_far and norm(jump) > noise else None


class _LoadCheck:
    """Compares checksums of all trained weights across `load_state_dict`. It waits for the device.

    It is made just before the first load that follows a step.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._before = self._checksums()
        self.unverifiable: set[int] = set()
        """The ids of loaded parameters whose change this rank might not see."""

    def has_changed(self) -> bool:
        return self._before != self._checksums() or self._is_partial_and_unverifiable()

    def _checksums(self) -> list[float]:
        masters, shards = self._adapter.masters(), self._adapter.shards
        boxes = (
            s.view(masters[i].detach())
            for i in self._adapter.optimized_indices()
            for s in shards[i]
        )
        return [box.sum(dtype=torch.float32).item() for box in boxes]

    def _is_partial_and_unverifiable(self) -> bool:
        """A load of all weights shows in every rank's sample. One of a few layers may not."""
        watcher = self._adapter.step_watcher
        held = watcher.weights() if watcher else ()
        weights = (p for module in self._adapter.modules for p in module.parameters())
        trained = {id(p) for p in weights if p.requires_grad and id(p) in held}
        return 0 < len(self.unverifiable & trained) < len(trained)


def _first_row(shard: Shard) -> tuple[int | slice, ...] | None:
    return (*(0 for _ in shard.size[1:]), slice(_ELEMENTS)) if shard.size else None


def _sample(copy: HostCopy) -> Sample:
    """Diverged values become zeros, which numpy can compute with. The NaN check names them."""
    values = torch.cat([torch.empty(0, dtype=torch.float32, device="cpu"), *copy.result()])
    return values.float().nan_to_num(0, 0, 0).double().numpy()


def _rounded(sample: Sample, dtype: torch.dtype) -> Sample:
    return torch.from_numpy(sample).to(dtype).double().numpy()
