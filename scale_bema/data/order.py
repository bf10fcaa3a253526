"""The order in which examples are trained on: `Order` for one pool, `Mixture` for weighted sources.

Both are endless streams with no state and no knowledge of ranks. So a run's place in its data is
one integer, the number of examples taken so far, and it can resume at any world size.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from scale_bema.errors import InputError


@dataclass(frozen=True)
class Order:
    """An endless stream of the indices below `size`, shuffled anew for each epoch."""

    size: int
    seed: int

    def __post_init__(self) -> None:
        if self.size < 1:
            raise InputError(f"An order needs at least one example, not {self.size}.")

    def take(self, start: int, count: int) -> list[int]:
        """The `count` indices from position `start` on, running into the next epoch if need be."""
        _require_range(start, count)
        taken: list[int] = []
        while len(taken) < count:
            epoch, offset = divmod(start + len(taken), self.size)
            taken += self._slice(epoch, slice(offset, offset + count - len(taken))).tolist()
        return taken

    def _slice(self, epoch: int, positions: slice) -> np.ndarray:
        if epoch not in self._shuffle_by_epoch:
            self._shuffle_by_epoch.clear()
            self._shuffle_by_epoch[epoch] = self._shuffle(epoch)
        return self._shuffle_by_epoch[epoch][positions]

    def _shuffle(self, epoch: int) -> np.ndarray:
        return shuffle(self.size, self.seed, epoch)

    @cached_property
    def _shuffle_by_epoch(self) -> dict[int, np.ndarray]:
        """The current epoch's shuffle. The cache of `shuffle` is too small for a mixture."""
        return {}


def _require_range(start: int, count: int) -> None:
    if start < 0 or count < 0:
        raise InputError(f"start and count cannot be negative, but are {start} and {count}.")


@lru_cache(maxsize=2)
def shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    """Indices sorted by a hash of each.

    NumPy and torch may change their generators in any release, and a resumed run would then
    repeat some examples and miss others. SHAKE is a standard, so its stream is fixed.
    """
    stream = hashlib.shake_128(f"order 1, seed {seed}, epoch {epoch}".encode()).digest(8 * size)
    return np.argsort(np.frombuffer(stream, dtype="<u8"), kind="stable")


def integer_ratio(weights: Sequence[float]) -> list[int]:
    """The smallest integers in the ratio of the weights as written: 0.7 and 0.3 give 7 and 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    unit = Fraction(
        math.gcd(*(w.numerator for w in exact)), math.lcm(*(w.denominator for w in exact))
    )
    return [int(weight / unit) for weight in exact]


class Mixture:
    """An endless stream of indices into sources that lie end to end, each with its own `Order`.

    A source of weight w gives an example, or has a *turn*, at the times 0.5/w, 1.5/w, 2.5/w and so
    on. Ties go to the earlier source. So any position can be computed without those before it.
    """

    def __init__(self, orders: Sequence[Order], weights: Sequence[int]) -> None:
        self._orders, self._weights = orders, weights
        self._offsets = [0, *accumulate(order.size for order in orders)]

    def take(self, start: int, count: int) -> list[int]:
        """The `count` indices from position `start` on."""
        _require_range(start, count)
        earlier, sources = self._schedule(start, count)
        taken = np.empty(count, np.int64)
        for source, order in enumerate(self._orders):
            (places,) = np.nonzero(sources == source)
            taken[places] = order.take(earlier[source], len(places))
            taken[places] += self._offsets[source]
        return taken.tolist()

    def _schedule(self, start: int, count: int) -> tuple[list[int], np.ndarray]:
        """How many turns each source had before `start`, and the sources of the next `count`."""
        # Each rounding in `_turns_by` is off by at most a half, so these enclose the wanted turns.
        margin = len(self._weights)
        first, last = self._turns_by(max(0, start - margin)), self._turns_by(start + count + margin)
        # Floats sort the times correctly as long as turns × weight is well below 2**53.
        is_exact = max(last) * max(self._weights) < 2**50
        times = [
            np.arange(2 * a + 1, 2 * b, 2) / weight
            if is_exact
            else np.array([Fraction(2 * turn + 1, weight) for turn in range(a, b)], object)
            for a, b, weight in zip(first, last, self._weights, strict=True)
        ]
        sources = np.repeat(np.arange(len(times)), [len(each) for each in times])
        sources = sources[np.argsort(np.concatenate(times), kind="stable")]
        skipped = start - sum(first)
        before = np.bincount(sources[:skipped], minlength=len(times)).tolist()
        return [a + b for a, b in zip(first, before, strict=True)], sources[skipped:][:count]

    def _turns_by(self, position: int) -> list[int]:
        """Each source's share of the first `position` turns, rounded to the nearest integer."""
        total = sum(self._weights)
        return [(2 * position * weight + total) // (2 * total) for weight in self._weights]
