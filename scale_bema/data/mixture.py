"""Drawing from several sources in fixed shares, whatever their sizes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from scale_bema.data.order import Order, require_range


def whole_numbers(weights: Sequence[float]) -> list[int]:
    """The smallest in the ratio of the weights as they are written: 0.7 and 0.3 give 7 and 3."""
    exact = [Fraction(str(weight)) for weight in weights]
    unit = Fraction(
        math.gcd(*(w.numerator for w in exact)), math.lcm(*(w.denominator for w in exact))
    )
    return [int(weight / unit) for weight in exact]


class Mixture:
    """An endless stream of indices into sources that lie end to end, each with its own `Order`.

    A source of weight w has its turns at the times 0.5/w, 1.5/w, 2.5/w and so on, and the earlier
    source wins a tie. So any position can be reached without replaying those before it, and as
    with `Order`, a run's place is one integer.
    """

    def __init__(self, orders: Sequence[Order], weights: Sequence[int]) -> None:
        self._orders, self._weights = orders, weights
        self._offsets = [0, *accumulate(order.size for order in orders)]

    def take(self, start: int, count: int) -> list[int]:
        """The `count` indices from position `start` on."""
        require_range(start, count)
        earlier, sources = self._schedule(start, count)
        taken = np.empty(count, np.int64)
        for source, order in enumerate(self._orders):
            (places,) = np.nonzero(sources == source)
            taken[places] = order.take(earlier[source], len(places))
            taken[places] += self._offsets[source]
        return taken.tolist()

    def _schedule(self, start: int, count: int) -> tuple[list[int], np.ndarray]:
        """The turns that each source has had before `start`, and whose the next `count` are."""
        # Each rounding in `_turns_by` is off by at most a half, so these enclose the wanted turns.
        margin = len(self._weights)
        first, last = self._turns_by(max(0, start - margin)), self._turns_by(start + count + margin)
        # Floats keep two times apart while a turn's number times a weight is well below 2**53.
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
        """Each source's share of so many turns, rounded."""
        total = sum(self._weights)
        return [(2 * position * weight + total) // (2 * total) for weight in self._weights]
