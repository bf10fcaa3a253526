"""The exponential moving average: EMA ← EMA + β·(θ − EMA)."""

from scale_bema.averaging.blend import LIVE, Blend, Update
from scale_bema.averaging.methods.base import Method


class EMA(Method):
    name = "ema"

    def state_names(self) -> tuple[str, ...]:
        return (self.own("ema"),)

    def updates(self, step: int) -> list[Update]:
        return [Update(self.own("ema"), LIVE, self.config.beta(step))]

    def reads(self, step: int) -> dict[str, Blend]:
        return {"ema": Blend(self.own("ema"))}
