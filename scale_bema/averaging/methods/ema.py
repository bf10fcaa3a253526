"""The exponential moving average: EMA ← EMA + β·(θ − EMA)."""

from scale_bema.averaging.blend import LIVE, Blend, Update
from scale_bema.averaging.methods.base import Clock, Method


class EMA(Method):
    name = "ema"

    def state_names(self) -> tuple[str, ...]:
        return (self.own("ema"),)

    def updates(self, clock: Clock) -> list[Update]:
        return [Update(self.own("ema"), LIVE, self.config.beta(clock.step))]

    def read(self, weights: str, clock: Clock, value: float | None) -> Blend:
        return Blend(self.own("ema"))
