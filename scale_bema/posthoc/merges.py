"""Weighted means of checkpoints that the hook has no counterpart of: they need the window's end.

Each gives the β with which every checkpoint enters a running mean. The first is 1.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise


def mean(steps: Sequence[int]) -> list[float]:
    """Equal weights, however the steps are spaced."""
    return [1 / count for count in range(1, len(steps) + 1)]


def wsm(steps: Sequence[int]) -> list[float]:
    """Weights that stand in for a 1 − √x decay of the learning rate (arXiv 2507.17634).

    The movement between two checkpoints is scaled by the decay's value halfway between them, so a
    checkpoint's weight is the fall of the decay over the steps nearest to it. The first and the
    last reach as far outwards as inwards: a linear decay over even steps would then be `mean`.
    """
    if len(steps) == 1:
        return [1.0]
    padded = [2 * steps[0] - steps[1], *steps, 2 * steps[-1] - steps[-2]]
    halfway = [(earlier + later) / 2 for earlier, later in pairwise(padded)]
    fallen = [math.sqrt(step - halfway[0]) for step in halfway]
    return [1 - before / after for before, after in pairwise(fallen)]


MERGES: dict[str, Callable[[Sequence[int]], list[float]]] = {"mean": mean, "wsm": wsm}
