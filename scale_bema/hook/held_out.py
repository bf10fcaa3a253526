"""A framework's held-out data: dividing it, and comparing two sets of weights on it."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from scale_bema.errors import ScaleBemaError
from scale_bema.parallel import ranks
from scale_bema.text import printable

MAX_SELECTION_EXAMPLES = 256
MAX_TEST_EXAMPLES = 1024
TEST_GROUPS = 16
"""The test split is scored in groups, whose spread gives the standard error."""


class CannotScore(ScaleBemaError):
    """Raised on all ranks. Its message completes the sentence "Nothing was tuned: ..."."""


class Score(NamedTuple):
    value: float
    weight: float
    """What `value` is a mean over, such as tokens or examples."""


class Splits(NamedTuple):
    """Numbers of units."""

    selection: list[int]
    test_groups: list[list[int]]

    @property
    def test(self) -> list[int]:
        return sorted(unit for group in self.test_groups for unit in group)


@dataclass(frozen=True)
class HeldOut:
    """Data in units that can be scored alone: examples, or batches. The same on every rank."""

    units: int
    score: Callable[[Sequence[int]], Score]
    """Scores the weights that the model holds on some units. Every rank gets the same result."""
    unit_examples: float = 1
    """The mean number of examples in a unit."""
    metric: str = "loss"
    maximize: bool = False
    is_mean: bool = True
    """Whether the metric of the whole is the mean of its parts', as a loss is and F1 is not."""
    selection_examples: int | None = None
    """By default a quarter, up to `MAX_SELECTION_EXAMPLES`."""

    def examples(self, units: Sequence[int]) -> int:
        return round(len(units) * self.unit_examples)

    def splits(self) -> Splits:
        """Both splits come from all over the data, which may be sorted. A lone unit only tests."""
        shuffler = random.Random(0)
        usual = min(self.units * self.unit_examples / 4, MAX_SELECTION_EXAMPLES)
        count = max(1, int((self.selection_examples or usual) / self.unit_examples))
        selection = _spread(range(self.units), min(count, self.units - 1), shuffler)

        others = sorted(set(range(self.units)) - set(selection))
        count = max(TEST_GROUPS, int(MAX_TEST_EXAMPLES / self.unit_examples))
        test = _spread(others, min(count, len(others)), shuffler)
        shuffler.shuffle(test)
        groups = [sorted(test[first::TEST_GROUPS]) for first in range(TEST_GROUPS)]
        return Splits(selection, [group for group in groups if group])


def _spread(units: Sequence[int], count: int, shuffler: random.Random) -> list[int]:
    """A random one from each of `count` equal stretches. A fixed stride could follow a pattern."""
    edges = [len(units) * part // max(count, 1) for part in range(count + 1)]
    return [units[shuffler.randrange(start, end)] for start, end in pairwise(edges)]


def mean(scores: Sequence[Score]) -> float:
    total = sum(score.weight for score in scores)
    return sum(score.value * score.weight for score in scores) / total if total else math.nan


def standard_error(groups: Sequence[Score]) -> float:
    """Of their mean. NaN without two groups."""
    groups = [group for group in groups if group.weight]
    if len(groups) < 2:
        return math.nan
    centre, total = mean(groups), sum(group.weight for group in groups)
    spread = math.hypot(*(group.weight / total * (group.value - centre) for group in groups))
    return spread * math.sqrt(len(groups) / (len(groups) - 1))


@contextmanager
def users_evaluation(barrier: ranks.StoreBarrier) -> Iterator[None]:
    """Turn an error in the user's own evaluation into `CannotScore`, so the run keeps its weights.

    An error on some ranks, while the others wait for them in a collective, can only go up.
    """
    why = None
    try:
        yield
    except Exception as error:
        if not barrier.arrive(wait=True):
            raise
        why = f"an evaluation raised {type(error).__name__}: {printable(str(error)[:300])}"
    else:
        barrier.arrive(wait=False)
    with ranks.raise_on_all_ranks():
        if why:
            raise CannotScore(why)
