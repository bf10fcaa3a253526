"""The double EMA: 2·EMA − EMA(EMA)."""

from scale_bema.averaging.blend import Blend, Update
from scale_bema.averaging.methods.base import Clock, Method
from scale_bema.averaging.methods.ema import EMA


class DEMA(EMA):
    name = "dema"
    offers = ("dema", "ema")

    def state_names(self) -> tuple[str, ...]:
        return self.own("ema"), self.own("ema_of_ema")

    def updates(self, clock: Clock) -> list[Update]:
        ema, ema_of_ema = self.state_names()
        return [
            *super().updates(clock),
            Update(ema_of_ema, Blend(ema), self.config.beta(clock.step)),
        ]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        ema, ema_of_ema = self.state_names()
        return Blend(ema).moved(0.0 if weights == "ema" else 1.0, ema, ema_of_ema)

    ingredient = Method.ingredient  # its own weights, not the EMA's
