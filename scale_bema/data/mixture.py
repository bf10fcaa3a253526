"""Drawing from several sources in fixed shares, whatever their sizes."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, count, islice, repeat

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
        return [
            self._offsets[source] + self._orders[source].take(turn, 1)[0]
            for _, source, turn in islice(self._turns_from(start), count)
        ]

    def _turns_from(self, start: int) -> Iterator[tuple[int, int, int]]:
        """The time of each turn, its source, and how many that source has had before."""
        total, period = sum(self._weights), math.lcm(*self._weights)
        # By the time t/total a source has had t*w/total turns, rounded. Each rounding adds at most
        # a half, so this t is sure not to be past `start`, and is only a few turns before it.
        t = max(0, start - len(self._weights))
        past = [(2 * t * weight + total) // (2 * total) for weight in self._weights]
        sources = []
        for source, (weight, turn) in enumerate(zip(self._weights, past, strict=True)):
            half = period // weight  # Times are whole numbers, so that no machine rounds them.
            sources.append(zip(count((2 * turn + 1) * half, 2 * half), repeat(source), count(turn)))
        return islice(heapq.merge(*sources), start - sum(past), None)
