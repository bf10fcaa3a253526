"""Keeping an average with the weights that it belongs to.

When other weights are loaded, it starts again. A state that does not fit the weights, or a resume
that brings none, stops the job at its first step or read, since the right state may still exist.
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


# JOINED averaging.load_check:
# Whether calls of `load_state_dict` have changed any trained weight. It waits for the device.


class LoadCheck:
    """Made just before the first load since a step."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._before = self._checksums()
        self.unverifiable: set[int] = set()
        """The ids of loaded parameters whose change this rank might not see."""

    def has_changed(self) -> bool:
        return self._before != self._checksums() or self._is_partial_and_unverifiable()

    def _checksums(self) -> list[float]:
        masters, shards = self._adapter.masters(), self._adapter.shards
        boxes = (s.view(masters[i].detach()) for i in self._adapter.stepped() for s in shards[i])
        return [box.sum(dtype=torch.float32).item() for box in boxes]

    def _is_partial_and_unverifiable(self) -> bool:
        """A load of all weights shows in every rank's sample. One of a few layers may not."""
        watcher = self._adapter.step_watcher
        held = watcher.weights() if watcher else ()
        weights = (p for module in self._adapter.modules for p in module.parameters())
        trained = {id(p) for p in weights if p.requires_grad and id(p) in held}
        return 0 < len(self.unverifiable & trained) < len(trained)


# JOINED averaging.weight_check:
# Noticing that weights were loaded or rolled back. Between two steps, that is so if:
#
# 1. a `load_state_dict` changed them;
# 2. a sampled tensor is back at the values of an earlier step; or
# 3. most sampled tensors jumped, much further than ever before, and off the way that they came.
#
# Rules 2 and 3 look only at tensors that were rewritten: many elements changed, to distinct values.
# Clipping and pruning do not do that. A step only starts a copy of the sample to the host, and looks
# at earlier copies that have arrived, so it never waits for the device.

_TENSORS, _ELEMENTS = 8, 64
_HISTORY = 240_000
"""How many hashes of earlier values are kept, at three for each tensor and step."""
_SETTLING = 3
"""Steps in which a loop shows how far it moves its weights."""

Sample = np.ndarray


class WeightCheck:
    """Follows this rank's weights from `step` on. Its checks return a cause, or None."""

    def __init__(self, adapter: Adapter, step: int) -> None:
        shards = [(i, s) for i in adapter.stepped() for s in adapter.shards[i] if s.numel]
        shards = shards[:: math.ceil(len(shards) / _TENSORS) or 1]
        self._adapter, self._sampled = adapter, [(i, s, _first_row(s)) for i, s in shards]
        sizes = (min(shard.size[-1], _ELEMENTS) if shard.size else 1 for _, shard in shards)
        self._parts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        """Where each tensor lies in a sample."""
        self._copies: deque[tuple[HostCopy, int, bool]] = deque()
        self._steps_by_hash: OrderedDict[int, int] = OrderedDict()
        self._first = self._last = np.empty(0)
        self._edited: set[int] = set()
        """The sampled tensors that the loop itself has changed."""
        self._settled_at, self._largest_move = step + _SETTLING, 0.0
        self._before_load: tuple[Sample, LoadCheck] | None = None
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
        """It notes nothing, so weights that are put back before the next step leave no trace."""
        self._look_at_copies(wait=True)
        sample = _sample(self._copy())
        cause = self._cause or self._loaded(sample, step) or self._rolled_back(sample, step)
        return cause or (None if may_jump else self._jumped(sample, step))

    def before_load(self, unverifiable: set[int]) -> None:
        self._before_load = self._before_load or (_sample(self._copy()), LoadCheck(self._adapter))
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
            alone = then < step and not is_frozen and index not in self._edited
            together = then < step - 1 and 2 * [*earlier.values()].count(then) > len(hashes)
            if alone or together:
                return f"the weights went back to those of step {then}"
        return None

    def _jumped(self, sample: Sample, step: int) -> str | None:
        if step < self._settled_at or 2 * len(self._rewritten(sample)) < len(self._parts):
            return None
        way, jump = self._last - self._first, sample - self._last
        # Lookahead's pull and an outer step go along the way that the weights have come.
        sideways = jump - way * (jump @ way) / max(way @ way, 1e-30)
        noise = 4 * self._largest_move + 2 * norm(self._last - _rounded(self._last, torch.bfloat16))
        is_far = norm(jump) > norm(way) or 2 * norm(sideways) > norm(way)
        return "the weights were overwritten" if is_far and norm(jump) > noise else None


def _first_row(shard: Shard) -> tuple[int | slice, ...] | None:
    return (*(0 for _ in shard.size[1:]), slice(_ELEMENTS)) if shard.size else None


def _sample(copy: HostCopy) -> Sample:
    """Diverged values become zeros, which numpy can compute with. The NaN check names them."""
    values = torch.cat([torch.empty(0, dtype=torch.float32, device="cpu"), *copy.result()])
    return values.float().nan_to_num(0, 0, 0).double().numpy()


def _rounded(sample: Sample, dtype: torch.dtype) -> Sample:
    """As a checkpoint may store it."""
    return torch.from_numpy(sample).to(dtype).double().numpy()


# JOINED averaging.continuity:
# Keeping an average with the weights that it belongs to.
#
# When other weights are loaded, it starts again. A state that does not fit the weights, or a resume
# that brings none, stops the job at its first step or read, since the right state may still exist.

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
            taken = (
                weight_sample.take(adapter.shards, adapter.masters()) if self.fingerprint else []
            )
            roughly = roughly or self._may_jump()
            self.fits = weight_sample.matches(taken, self.fingerprint, roughly=roughly)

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
