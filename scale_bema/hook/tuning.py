"""Finding the best of the models that a run holds, by trying a few of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from scale_bema.averaging.average_set import AverageSet, Progress
from scale_bema.averaging.choice import Choice
from scale_bema.averaging.methods.base import Search
from scale_bema.errors import InputError, NonFiniteError
from scale_bema.parallel import ranks

PROBES = 4
"""With BEMA and a power average, the search then takes at most 12 evaluations."""


class NoFiniteScore(NonFiniteError):
    """No candidate could be scored. Unlike other errors in a swap, all ranks raise this one."""


class Trial(NamedTuple):
    choice: Choice
    score: float
    alpha: float | None
    """Where the trial lies on its average's line EMA + α·(θ − θ₀), if it does."""


@dataclass(frozen=True)
class Tuning:
    """What `BEMA.tune` found. The same on every rank."""

    best: Choice
    """The winner, as `swapped` and `export` take it."""
    score: float
    trials: tuple[Trial, ...]
    """Everything that was tried, in order."""


def tune(
    averages: AverageSet,
    progress: Progress,
    score: Callable[[Choice], Any],
    probes: int = PROBES,
    maximize: bool = False,
) -> Tuning:
    """`score` evaluates one choice on this rank. Each average gets `probes` more tries."""
    if isinstance(probes, bool) or not isinstance(probes, int) or probes < 0:
        raise InputError(f"probes must be a whole number from 0 up, not {probes!r}.")
    trials: list[Trial] = []

    def cost(trial: Trial) -> float:
        return math.inf if not math.isfinite(trial.score) else trial.score * (-1 if maximize else 1)

    def attempt(choice: Choice, search: Search | None = None, value: float = 0.0) -> float:
        alpha = value if search and search.name == "alpha" else None
        trials.append(Trial(choice, _mean_over_ranks(score(choice)), alpha))
        return cost(trials[-1])

    attempt(Choice("live"))
    for method in averages.methods:
        if (clock := averages.clock(method, progress)) is None:
            continue
        search, costs = averages.search(method), {}
        for weights in method.evaluated():
            value = method.standard_value(weights, clock)
            costs[value] = attempt(Choice(weights, method.average), search, value)
        for _ in range(probes):
            if search is None or (guess := next_value(costs, search)) is None:
                break
            choice = Choice(method.name, method.average, **{search.name: guess})
            costs[guess] = attempt(choice, search, guess)

    best = min(trials, key=cost)
    if not math.isfinite(best.score):
        raise NoFiniteScore("The evaluation gave NaN or infinity for every choice of weights.")
    return Tuning(best.choice, best.score, tuple(trials))


def next_value(costs: Mapping[float, float], search: Search) -> float | None:
    """Where to look next, or None when the best value is pinned down.

    A loss is close to a parabola along a line of weights, so the vertex through three points is a
    good guess. It stays between the best point's neighbours, in case the metric is rough.
    """
    values = sorted(costs)
    best = min(values, key=costs.__getitem__)
    place = values.index(best)
    first = max(0, min(place - 1, len(values) - 3))
    guess = _vertex({value: costs[value] for value in values[first : first + 3]})
    if 0 < place < len(values) - 1:
        low, high = values[place - 1], values[place + 1]
        if guess is None:
            guess = (best + (low if best - low > high - best else high)) / 2
    elif guess is None or abs(guess - best) < search.resolution:  # nothing is known past the edge
        stride = max(values[-1] - values[0] if guess is None else 0, search.stride)
        guess = best + stride if best == values[-1] else best - stride
    guess = round(max(search.low, min(search.high, guess)), 3)
    return None if any(abs(guess - value) < search.resolution for value in values) else guess


def _vertex(points: Mapping[float, float]) -> float | None:
    """The minimum of the parabola through three points, if it has one."""
    if len(points) < 3 or not all(map(math.isfinite, points.values())):
        return None
    (a, at_a), (b, at_b), (c, at_c) = points.items()
    left, right = (at_b - at_a) / (b - a), (at_c - at_b) / (c - b)
    curvature = (right - left) / (c - a)
    return (a + b) / 2 - left / (2 * curvature) if curvature > 0 else None


def _mean_over_ranks(score: Any) -> float:
    """The mean over the ranks that have a score. A pipeline's early stages have none."""
    with ranks.raise_on_all_ranks():
        try:
            mine = None if score is None else float(score)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"The evaluation must return one number, not a {type(score).__name__}."
            ) from None
    total, count = ranks.all_reduce_sum([mine or 0.0, mine is not None])
    if not count:
        raise InputError("The evaluation returned None on every rank, and must return a number.")
    # Ranks whose sums differ in the last bit could otherwise go on to try different values.
    return ranks.broadcast_object(total / count)
