"""The power average (Karras et al., arXiv 2312.02696), which weighs step τ by τ^γ.

Its window is a fixed share of the run so far, so it needs neither θ₀ nor the run's length.
"""

import functools
from bisect import bisect_right

from scale_bema.averaging.blend import LIVE, THETA, THETA0, Blend, Update, mixed
from scale_bema.averaging.methods.base import Clock, Method


class Power(Method):
    name = "power"
    offers = ("power",)
    ignores = (
        *("update_freq", "ema_power", "bias_power", "lag", "multiplier"),
        *("min_ema_multiplier", "decay"),
    )
    takes = "shrink"

    def state_names(self) -> tuple[str, ...]:
        return (self.own("power"),)

    def updates(self, clock: Clock) -> list[Update]:
        return [Update(self.own("power"), LIVE, self._beta(clock))]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        """R = P + β·(θ − P), to include the steps since an update; then R + λ·(θ₀ − R)."""
        average = self.own("power")
        recent = Blend(average).moved(self._beta(clock), THETA, average)
        return mixed({recent: 1 - value, Blend(THETA0): value}) if value else recent

    def last_update(self, elapsed: int) -> int:
        return _schedule()[bisect_right(_schedule(), elapsed) - 1]

    def first_update(self) -> int:
        return 1

    def _beta(self, clock: Clock) -> float:
        """The weight of the steps since the last update, for which the newest θ stands in."""
        before, now = clock.updated - clock.origin, clock.step - clock.origin
        return 1 - (before / now) ** (self.config.gamma + 1)


def update_steps(elapsed: int) -> list[int]:
    """0, then the step of each update up to `elapsed`."""
    return _schedule()[: bisect_right(_schedule(), elapsed)]


@functools.cache
def _schedule() -> list[int]:
    """0, then the step of each update. They lie 1% of the run so far apart, and at least 1."""
    steps = [0]
    while steps[-1] < 2**63:
        steps.append(steps[-1] + max(1, steps[-1] // 100))
    return steps
