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
from collections.abc import Sequence

import torch

from scale_bema.averaging.host_copy import HostCopy
from scale_bema.sharding.adapter import Adapter

_TENSORS, _ELEMENTS = 8, 64
_HISTORY = 240_000
"""How many hashes of earlier values are kept, at three for each tensor and step."""
_SETTLING = 3
"""Steps in which a loop shows what it does to its weights."""

Sample = list[torch.Tensor]


class WeightCheck:
    """Follows this rank's weights from `step` on. Its checks return a cause, or None."""

    def __init__(self, adapter: Adapter, step: int) -> None:
        shards = [(i, s) for i in adapter.stepped() for s in adapter.shards[i] if s.numel]
        self._adapter, self._sampled = adapter, shards[:: math.ceil(len(shards) / _TENSORS) or 1]
        self._copies: deque[tuple[HostCopy, int, bool]] = deque()
        self._steps_by_hash: OrderedDict[int, int] = OrderedDict()
        self._first: Sample = []
        self._last: Sample = []
        self._edited: set[int] = set()
        """The sampled tensors that the loop itself has changed."""
        self._settled_at, self._largest_move = step + _SETTLING, 0.0
        self._before_load: tuple[Sample, list[float]] | None = None
        self._unverifiable: set[int] = set()
        self._cause: str | None = None
        self.after_step(step)

    def after_step(self, step: int) -> None:
        self._copies.append((self._copy(), step, True))
        self._look_at_copies()

    def before_step(self, step: int) -> str | None:
        if self._before_load:
            self._cause, self._before_load = self.before_read(step), None
            self._unverifiable.clear()
        self._copies.append((self._copy(), step, False))
        self._look_at_copies()
        return self._cause

    def before_read(self, step: int, *, may_jump: bool = False) -> str | None:
        """It notes nothing, so weights that are put back before the next step leave no trace."""
        self._look_at_copies(wait=True)
        sample = _floats(self._copy())
        cause = self._cause or self._loaded(sample, step) or self._rolled_back(sample, step)
        return cause or (None if may_jump else self._jumped(sample, step))

    def before_load(self, unverifiable: set[int]) -> None:
        """`unverifiable` are the ids of parameters whose change this rank might not see."""
        self._unverifiable |= unverifiable
        self._before_load = self._before_load or (_floats(self._copy()), self._checksums())

    def _copy(self) -> HostCopy:
        """The start of the first row of some shards."""
        masters = self._adapter.some_masters(master for master, _ in self._sampled)
        boxes = (shard.view(masters[master].detach()) for master, shard in self._sampled)
        return HostCopy([torch.atleast_1d(box[(0,) * (box.ndim - 1)])[:_ELEMENTS] for box in boxes])

    def _checksums(self) -> list[float]:
        masters, shards = self._adapter.masters(), self._adapter.shards
        boxes = (s.view(masters[i].detach()) for i in self._adapter.stepped() for s in shards[i])
        return [box.sum(dtype=torch.float32).item() for box in boxes]

    def _look_at_copies(self, *, wait: bool = False) -> None:
        while self._copies and (wait or self._copies[0][0].has_arrived()):
            copy, step, by_optimizer = self._copies.popleft()
            sample = _floats(copy)
            changed = self._changed(sample)
            if not by_optimizer:
                cause = self._rolled_back(sample, step) or self._jumped(sample, step)
                self._cause = self._cause or cause
                self._edited.update(changed)
            if changed:
                self._largest_move = max(self._largest_move, _distance(sample, self._last))
            if by_optimizer:
                self._first, self._last, changed = self._first or sample, sample, range(len(sample))
            for index in changed:
                for dtype in (torch.float32, torch.bfloat16, torch.half):  # as a file may round
                    self._steps_by_hash[_hash(index, sample[index].to(dtype).float())] = step
            while len(self._steps_by_hash) > _HISTORY:
                self._steps_by_hash.popitem(last=False)

    def _changed(self, sample: Sample) -> Sequence[int]:
        return [index for index, last in enumerate(self._last) if not last.equal(sample[index])]

    def _rewritten(self, sample: Sample) -> list[int]:
        new = {i: sample[i][sample[i] != self._last[i]] for i in self._changed(sample)}
        return [i for i in new if len(new[i].unique()) > max(3, len(sample[i]) / 3)]

    def _loaded(self, sample: Sample, step: int) -> str | None:
        if self._before_load is None:
            return None
        before, checksums = self._before_load
        steps = {self._steps_by_hash.get(_hash(*part)) for part in enumerate(sample)}
        if steps == {step} and _distance(sample, before):
            return None  # an inner loop went back to where this step began
        # DCP has read into the weights by the time that it calls `load_state_dict`.
        changed = set(self._changed(sample)) - self._edited or checksums != self._checksums()
        changed = changed or self._is_partial_and_unverifiable()
        return "other weights were loaded" if changed else None

    def _is_partial_and_unverifiable(self) -> bool:
        """The sample can vouch for a load of all weights, but not for one of a few layers."""
        watcher = self._adapter.step_watcher
        held = watcher.weights() if watcher else ()
        weights = (p for module in self._adapter.modules for p in module.parameters())
        trained = {id(p) for p in weights if p.requires_grad and id(p) in held}
        return set() < self._unverifiable & trained < trained

    def _rolled_back(self, sample: Sample, step: int) -> str | None:
        find = self._steps_by_hash.get
        earlier = {i: find(_hash(i, sample[i]), step) for i in self._rewritten(sample)}
        for index, then in earlier.items():
            # A loop that edits a tensor may bring it back by chance, or freeze it by undoing each
            # step. That tensor counts only together with most others.
            is_held = then == step - 1 and sample[index].equal(self._first[index])
            alone = then < step and not is_held and index not in self._edited
            together = then < step - 1 and 2 * [*earlier.values()].count(then) > len(sample)
            if alone or together:
                return f"the weights went back to those of step {then}"
        return None

    def _jumped(self, sample: Sample, step: int) -> str | None:
        if step < self._settled_at or 2 * len(self._rewritten(sample)) < max(1, len(sample)):
            return None
        first, last, now = map(torch.cat, (self._first, self._last, sample))
        way, jump = last - first, now - last
        # Lookahead's pull and an outer step go along the way that the weights have come.
        sideways = jump - way * (jump @ way) / (way @ way).clamp(min=1e-30)
        noise = 4 * self._largest_move + 2 * torch.dist(last, last.bfloat16())
        is_far = jump.norm() > way.norm() or 2 * sideways.norm() > way.norm()
        return "the weights were overwritten" if is_far and jump.norm() > noise else None


def _floats(copy: HostCopy) -> Sample:
    return [values.to(torch.float32, copy=True) for values in copy.result()]


def _distance(a: Sample, b: Sample) -> float:
    return torch.dist(torch.cat(a), torch.cat(b)).item()


def _hash(index: int, values: torch.Tensor) -> int:
    return hash((index, values.numpy().tobytes()))
