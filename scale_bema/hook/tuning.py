"""Fitting the mix of a run's averages, its live weights and θ₀ that scores best.

Between these weights the loss is nearly quadratic. So the search evaluates a fixed stencil of
mixes, fits a quadratic to their scores, and probes a few times at its lowest point nearby.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.averaging.blend import THETA, Blend
from scale_bema.errors import InputError, NonFiniteError
from scale_bema.parallel import ranks

Point = tuple[float, ...]


PROBES = 4
"""Under "auto", the fit then takes at most 16 evaluations."""

# How much of an ingredient the first trials add: the unit of its axis. θ₀ ("initial") lies much
# further away than the others.
_STEP_SIZES = {"live": 0.3, "initial": 0.05}
_AVERAGE_STEP_SIZE = 0.2

_RADIUS = 2.0
"""The longest move. After one that fails, the next is at most half as long."""
_RESOLUTION = 0.1
"""A point this near to one that was tried is not worth an evaluation."""


class NoFiniteScore(NonFiniteError):
    """No candidate could be scored. Unlike other errors in a swap, all ranks raise this one."""


class Trial(NamedTuple):
    choice: Choice
    score: float


@dataclass(frozen=True)
class Tuning:
    """What `BEMA.tune` found. The same on every rank."""

    best: Choice
    """The winner. Until the next step, it is what a read gives by default."""
    score: float
    trials: tuple[Trial, ...]
    """Everything that was tried, in order."""


class Search:
    """The search at one step. Each mix is a `Point`, with the first average at the origin.

    Each other ingredient has an axis, whose unit changes the loss about as much as the others' do.
    """

    def __init__(self, averages: AverageSet, progress: Progress, probes: int = PROBES) -> None:
        if isinstance(probes, bool) or not isinstance(probes, int) or probes < 0:
            raise InputError(f"probes must be a whole number from 0 up, not {probes!r}.")
        self._tensors = [THETA, *averages.state_names]
        self._ingredients, self._probes = averages.ingredients(progress), probes
        _, *axes = self._ingredients
        self._steps = np.array([_STEP_SIZES.get(name, _AVERAGE_STEP_SIZE) for name in axes])

        # The live weights and each method's own are always tried, and the earliest wins a tie.
        named = [Choice("live")] + [
            Choice(method.readable_weights[0], method.average)
            for method in averages.methods
            if method.clock(progress) and method.average in (None, *averages.extra)
        ]
        self._first_trials: dict[Point, Choice] = {}
        for choice in named:
            self._first_trials.setdefault(self._point(averages.blend(choice, progress)), choice)
        for point in [(0.0,) * len(self._steps), *_stencil(len(self._steps))]:
            self._first_trials.setdefault(point, self._mix(point))

    @property
    def most_trials(self) -> int:
        return len(self._first_trials) + self._probes

    def run(self, score: Callable[[Choice], Any], *, maximize: bool) -> Tuning:
        """`score` evaluates one choice on this rank."""
        trials: list[Trial] = []

        def cost(trial: Trial) -> float:
            if not math.isfinite(trial.score):
                return math.inf
            return -trial.score if maximize else trial.score

        def attempt(choice: Choice) -> float:
            trials.append(Trial(choice, _mean_over_ranks(score(choice))))
            return cost(trials[-1])

        costs = {point: attempt(choice) for point, choice in self._first_trials.items()}
        for made in range(self._probes):
            # Rank 0 decides, since linear algebra may round differently on another kind of CPU.
            point = ranks.broadcast_object(_next_point(costs, made))
            if point is None:
                break
            costs[point] = attempt(self._mix(point))
        best = min(trials, key=cost)
        if not math.isfinite(best.score):
            raise NoFiniteScore("The evaluation gave NaN or infinity for every choice of weights.")
        return Tuning(best.choice, best.score, tuple(trials))

    def _mix(self, point: Point) -> Choice:
        weights = [round(float(weight), 4) for weight in self._steps * point]
        weights.insert(0, round(1 - sum(weights), 4))
        mix = zip(self._ingredients, weights, strict=True)
        return Choice("mix", mix=tuple((name, weight) for name, weight in mix if weight))

    def _point(self, blend: Blend) -> Point:
        """The point that gives the same weights as `blend`, such as standard BEMA's."""
        shares = [each.shares() for each in (blend, *self._ingredients.values())]
        target, *ingredients = ([own.get(name, 0) for name in self._tensors] for own in shares)
        weights = np.linalg.lstsq(np.transpose(ingredients), target, rcond=None)[0]
        return tuple((weights[1:] / self._steps).round(6))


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
    # Ranks whose sums differ in the last bit could otherwise choose different winners.
    return ranks.broadcast_object(total / count)


def _stencil(dimensions: int) -> list[Point]:
    """Points that, with the origin, determine a quadratic's slopes, curvatures and cross terms.

    Beyond three dimensions there are too many cross terms, and only the first is measured.
    """
    axes = np.eye(dimensions)
    diagonals = [first + second for first, second in combinations(axes, 2)]
    return [*map(tuple, [*axes, *-axes, *(diagonals if dimensions <= 3 else diagonals[:1])])]


def _next_point(costs: Mapping[Point, float], probes_made: int) -> Point | None:
    """The lowest point near the best one, by a fitted quadratic. None if that has been tried.

    `costs` are in the order of their evaluation, and the last `probes_made` came from here. The
    caller keeps the best of all points, so on a rough function, where the quadratic is a poor
    guide, only evaluations are lost.
    """
    finite = {point: value for point, value in costs.items() if math.isfinite(value)}
    if len(finite) < 2:
        return None
    best = min(finite, key=finite.__getitem__)
    probes = [*costs][len(costs) - probes_made :]
    failed = probes[probes.index(best) + 1 :] if best in probes else probes
    radius = min([_RADIUS, *(math.dist(point, best) / 2 for point in failed)])
    point = tuple(best + _lowest_within(radius, *_quadratic_around(best, finite)))
    return None if any(math.dist(point, other) < _RESOLUTION for other in costs) else point


def _quadratic_around(centre: Point, costs: Mapping[Point, float]) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian at `centre`, by least squares in which far points count less."""
    offsets = np.array([*costs]) - centre
    rises = np.array([*costs.values()]) - costs[centre]
    size = len(centre)
    products = (offsets[:, :, None] * offsets[:, None, :]).reshape(len(costs), -1) / 2
    terms = np.hstack([np.ones((len(costs), 1)), offsets, products])
    weights = 1 / (1 + np.linalg.norm(offsets, axis=1) ** 3)
    # Of the solutions that fit equally well this is the smallest, so its Hessian is symmetric.
    solution = np.linalg.lstsq(terms * weights[:, None], rises * weights, rcond=1e-9)[0]
    return solution[1 : size + 1], solution[size + 1 :].reshape(size, size)


def _lowest_within(radius: float, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """Newton's step, with the least damping that keeps it downhill and within `radius`."""
    curvatures, axes = np.linalg.eigh(hessian)
    slopes = axes.T @ gradient
    if not slopes.any():
        return slopes
    curvatures -= min(0.0, curvatures.min())
    enough = np.linalg.norm(slopes) / radius
    steps = (-slopes / (curvatures + damping) for damping in enough * np.geomspace(1e-4, 2, 60))
    return axes @ next(step for step in steps if np.linalg.norm(step) <= radius)
