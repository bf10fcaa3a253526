"""Minimising a nearly quadratic function of a few variables, in very few evaluations.

Points are in units of a step that changes the function noticeably, so one length suits all axes.
"""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np

Point = tuple[float, ...]

_RADIUS = 2.0
"""The longest move. After one that fails, the next is at most half as long."""
_RESOLUTION = 0.1
"""A point this near to one that was tried is not worth an evaluation."""


def stencil(dimensions: int) -> list[Point]:
    """Points that, with the origin, give a quadratic's slopes, curvatures and first cross terms.

    That is all cross terms up to three dimensions, and one beyond. Their number grows too fast.
    """
    axes = np.eye(dimensions)
    diagonals = [first + second for first, second in combinations(axes, 2)]
    return [*map(tuple, [*axes, *-axes, *(diagonals if dimensions <= 3 else diagonals[:1])])]


def next_point(costs: Mapping[Point, float], probes_made: int) -> Point | None:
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
