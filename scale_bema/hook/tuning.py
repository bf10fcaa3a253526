"""Finding the best of the models that a run holds, by trying a few of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.errors import InputError, NonFiniteError
from scale_bema.parallel import ranks

MAX_ALPHA = 2.0
"""The search stays within ± this."""
_RESOLUTION = 0.02
_LEAST_STRIDE = 0.25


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
    probes: int,
    maximize: bool,
) -> Tuning:
    """`score` evaluates one choice on this rank. `probes` more α are tried for each average."""
    if isinstance(probes, bool) or not isinstance(probes, int) or probes < 0:
        raise InputError(f"probes must be a whole number from 0 up, not {probes!r}.")
    trials: list[Trial] = []

    def cost(trial: Trial) -> float:
        return math.inf if not math.isfinite(trial.score) else trial.score * (-1 if maximize else 1)

    def attempt(choice: Choice, alpha: float | None = None) -> float:
        trials.append(Trial(choice, _mean_over_ranks(score(choice)), alpha))
        return cost(trials[-1])

    attempt(Choice("live"))
    for name, method in averages.methods.items():
        config = method.config
        if not progress.has_updated(config):
            continue
        if config.method != "bema":
            attempt(Choice(config.method, name))
            continue
        standard = config.alpha(progress.step)
        costs = {0.0: attempt(Choice("ema", name), 0.0)}
        costs[standard] = attempt(Choice("bema", name), standard)
        for _ in range(probes):
            if (alpha := next_alpha(costs)) is None:
                break
            costs[alpha] = attempt(Choice("bema", name, alpha), alpha)

    best = min(trials, key=cost)
    if not math.isfinite(best.score):
        raise NonFiniteError("The evaluation gave NaN or infinity for every choice of weights.")
    return Tuning(best.choice, best.score, tuple(trials))


def next_alpha(costs: Mapping[float, float]) -> float | None:
    """Where to look next, or None when the best α is pinned down.

    A loss is close to a parabola in α, so the vertex through three points is a good guess. The
    guess stays between the best point's neighbours, which keeps a rough metric from misleading it.
    """
    alphas = sorted(costs)
    best = min(alphas, key=costs.__getitem__)
    place = alphas.index(best)
    first = max(0, min(place - 1, len(alphas) - 3))
    guess = _vertex({alpha: costs[alpha] for alpha in alphas[first : first + 3]})
    if 0 < place < len(alphas) - 1:
        low, high = alphas[place - 1], alphas[place + 1]
        if guess is None:
            guess = (best + (low if best - low > high - best else high)) / 2
    elif guess is None or abs(guess - best) < _RESOLUTION:  # nothing is known beyond the edge
        stride = max(alphas[-1] - alphas[0] if guess is None else 0, _LEAST_STRIDE)
        guess = best - stride if place == 0 else best + stride
    guess = round(max(-MAX_ALPHA, min(MAX_ALPHA, guess)), 3)
    return None if any(abs(guess - alpha) < _RESOLUTION for alpha in alphas) else guess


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
    # Ranks whose sums differ in the last bit could otherwise go on to try different α.
    return ranks.broadcast_object(total / count)
