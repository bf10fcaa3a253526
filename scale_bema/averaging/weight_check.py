"""Noticing that the weights are no longer those that the average has followed.

A step only starts a copy of part of the fingerprint to the host, and looks at earlier copies that
have arrived. So it makes no collective, and never waits for the device.
"""

import math
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence

import torch

from scale_bema.averaging import fingerprint
from scale_bema.averaging.host_copy import HostCopy
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.shard import Shard

_PARTS = 8
_HISTORY = 200_000
"""How many hashes of earlier weights are kept, at two for each step."""
_JUMP = 4
"""Loops may clip, normalise or pull back their weights between steps. A change is theirs unless it
is this many times the largest so far, and more than the whole way that the weights have come."""
_SETTLING = 3
"""Steps in which the run shows how far it moves its weights."""

Handler = Callable[[torch.Tensor, int], None]


class WeightCheck:
    """Follows the weights from `start` on, and warns once if it loses them."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.stop()

    def stop(self) -> None:
        self._parts: list[fingerprint.Part] = []
        self._saved: torch.Tensor | None = None
        self._copies: deque[tuple[Handler, HostCopy, int]] = deque()
        self._steps_by_hash: OrderedDict[int, int] = OrderedDict()
        self._first: torch.Tensor | None = None
        self._last: torch.Tensor | None = None
        self._edited_at: int | None = None
        """The last step whose weights did not come from the optimizer alone."""
        self._largest_change, self._steps = 0.0, 0

    def start(self, step: int, saved: Mapping[Shard, torch.Tensor] | None = None) -> None:
        """`saved` is the fingerprint that came with a loaded state."""
        self.stop()
        parts = fingerprint.parts(self._adapter.shards)
        self._parts = parts[:: math.ceil(len(parts) / _PARTS) or 1]
        if saved:  # the weights may be restored later, so only a match is final
            self._saved = torch.cat([saved[part.stored] for part in self._parts])
            self._sample(self._accept_match, step, self._adapter.masters())

    @property
    def awaits_weights(self) -> bool:
        """Whether a state was loaded, and the weights that it was saved with have not been seen."""
        return self._saved is not None

    def before_step(self, step: int) -> None:
        self._sample(self._check_step, step)

    def after_step(self, step: int) -> None:
        self._steps += 1
        self._sample(self._record, step)

    def before_read(self, step: int, masters: Sequence[torch.Tensor]) -> None:
        """Allows a jump: schedule-free optimizers move the weights for an evaluation."""
        self._sample(self._check_known, step, masters)

    def _sample(
        self, handle: Handler, step: int, masters: Sequence[torch.Tensor] | None = None
    ) -> None:
        """With `masters`, the caller is outside a step, and waits for the result."""
        if not self._parts:
            return
        tensors = masters or self._adapter.some_masters(part.master for part in self._parts)
        copy = HostCopy([part.read(tensors[part.master]) for part in self._parts])
        self._copies.append((handle, copy, step))
        while self._copies and (masters or self._copies[0][1].has_arrived()):
            handle, copy, step = self._copies.popleft()
            handle(torch.cat(copy.result()).float(), step)

    def _record(self, values: torch.Tensor, step: int) -> None:
        if self._last is not None:
            self._largest_change = max(self._largest_change, torch.dist(values, self._last).item())
        self._last = values
        if self._first is None:
            self._first, self._edited_at = values, step
        for stored in (values, values.bfloat16().float()):  # a checkpoint may round the masters
            self._steps_by_hash[_hash(stored)] = step
        while len(self._steps_by_hash) > _HISTORY:
            self._steps_by_hash.popitem(last=False)

    def _accept_match(self, values: torch.Tensor, step: int) -> None:
        saved = self._saved
        if saved is not None and any(
            torch.equal(values.to(dtype), saved.to(dtype)) for dtype in (torch.bfloat16, torch.half)
        ):
            self._saved = None
            self._record(values, step)

    def _check_known(self, values: torch.Tensor, step: int) -> None:
        self._accept_match(values, step)
        if self._saved is not None:
            self._warn(
                f"The BEMA state of step {step} was saved with other weights than the model has "
                f"now: it is from another step or run. Restore the weights and the state of one "
                f"checkpoint"
            )
            return
        earlier = self._steps_by_hash.get(_hash(values), step)
        # A constraint that holds the weights in one place takes back each step.
        if earlier < step and not earlier == self._edited_at == step - 1:
            self._warn(
                f"The weights were rolled back from step {step} to step {earlier}, and the average "
                f"still holds the steps between. Load the BEMA state of step {earlier}"
            )

    def _check_step(self, values: torch.Tensor, step: int) -> None:
        if self._last is not None and torch.equal(values, self._last):
            return
        self._check_known(values, step)
        if self._steps >= _SETTLING and self._has_jumped(values):
            self._warn(
                f"The weights were overwritten outside the optimizer after step {step}, and the "
                f"average still holds the earlier ones. Load their own BEMA state"
            )
        self._record(values, step)
        self._edited_at = step

    def _has_jumped(self, values: torch.Tensor) -> bool:
        if (last := self._last) is None or self._first is None:
            return False
        changed = (values != last).split([part.stored.numel for part in self._parts])
        if 2 * sum(bool(part.any()) for part in changed) <= len(changed):
            return False  # a load changes most tensors
        usual = max(_JUMP * self._largest_change, torch.dist(last, self._first).item())
        return bool(torch.dist(values, last) > usual + 2 * torch.dist(last, last.bfloat16()))

    def _warn(self, cause_and_cure: str) -> None:
        self.stop()
        warnings.warn(
            f"{cause_and_cure}, or call `bema.restart()` to start the average again.", stacklevel=2
        )


def _hash(values: torch.Tensor) -> int:
    return hash(values.numpy().tobytes())
