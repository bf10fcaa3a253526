"""The exponential moving average: EMA ← EMA + β·(θ − EMA)."""

from typing import ClassVar

from scale_bema.averaging.blend import LIVE, THETA0, Blend, Update
from scale_bema.averaging.methods.base import Clock, Method


class EMA(Method):
    name = "ema"
    offers: ClassVar[tuple[str, ...]] = ("ema",)

    def state_names(self) -> tuple[str, ...]:
        return (self.own("ema"),)

    def updates(self, clock: Clock) -> list[Update]:
        return [Update(self.own("ema"), LIVE, self.config.beta(clock.step))]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        return Blend(self.own("ema"))

    def ingredient(self, clock: Clock, *, has_theta0: bool) -> tuple[str, Blend]:
        """The wide average (EMA − r·θ₀) / (1 − r): the EMA without its share r of θ₀."""
        ema, share = self.own("ema"), self.share_of_theta0(clock)
        if not has_theta0 or share == 1:
            return ema, Blend(ema)
        return self.own("wide"), Blend(ema).moved(share / (1 - share), ema, THETA0)

    def share_of_theta0(self, clock: Clock) -> float:
        share, every = 1.0, self.config.update_freq
        for step in range(clock.origin + every, clock.updated + 1, every):
            share *= 1 - self.config.beta(step)
            if share < 1e-12:  # far below what fp32 resolves
                return 0.0
        return share
