"""The bias-corrected EMA: EMA + α·(θ − θ₀), computed when it is read."""

from scale_bema.averaging.blend import THETA0, Blend
from scale_bema.averaging.methods.base import Clock, Search
from scale_bema.averaging.methods.ema import EMA


class BEMA(EMA):
    name = "bema"
    also_offers = ("ema",)
    search = Search("alpha", low=-2, high=2, stride=0.25, resolution=0.02)

    def state_names(self) -> tuple[str, ...]:
        return (*super().state_names(), THETA0)

    def read(self, weights: str, clock: Clock, value: float | None) -> Blend:
        alpha = self.standard_value(weights, clock) if value is None else value
        return Blend(self.own("ema"), alpha)

    def standard_value(self, weights: str, clock: Clock) -> float:
        return 0.0 if weights == "ema" else self.config.alpha(clock.step)

    def evaluated(self) -> tuple[str, ...]:
        return ("ema", "bema")
