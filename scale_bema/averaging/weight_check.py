"""Noticing that weights were loaded or rolled back. Between two steps, that is so if:

1. a `load_state_dict` changed them;
2. a sampled tensor is back at the values of an earlier step; or
3. most sampled tensors jumped, much further than ever before, and off the way that they came.

Rules 2 and 3 look only at tensors that were rewritten: many elements changed, to distinct values.
Clipping and pruning do not do that. A step only starts a copy of the sample to the host, and looks
at earlier copies that have arrived, so it never waits for the device.
"""

import math
from collections import OrderedDict, deque
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.linalg import norm

from scale_bema.averaging.host_copy import HostCopy
from scale_bema.averaging.load_check import LoadCheck
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import Shard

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
