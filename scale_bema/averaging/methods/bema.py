"""The bias-corrected EMA: EMA + α·(θ − θ₀), computed when it is read."""

from scale_bema.averaging.blend import THETA0, Blend
from scale_bema.averaging.methods.base import Clock
from scale_bema.averaging.methods.ema import EMA


class BEMA(EMA):
    name = "bema"
    offers = ("standard", "ema")
    takes = "alpha"

    def state_names(self) -> tuple[str, ...]:
        return (*super().state_names(), THETA0)

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        alpha = self.config.alpha(clock.step) if value is None else value
        return Blend(self.own("ema")).moved(0.0 if weights == "ema" else alpha)
