"""The double EMA: 2·EMA − EMA(EMA)."""

from scale_bema.averaging.blend import Blend, Update
from scale_bema.averaging.methods.ema import EMA


class DEMA(EMA):
    name = "dema"

    def state_names(self) -> tuple[str, ...]:
        return self.own("ema"), self.own("ema_of_ema")

    def updates(self, step: int) -> list[Update]:
        ema, ema_of_ema = self.state_names()
        return [*super().updates(step), Update(ema_of_ema, Blend(ema), self.config.beta(step))]

    def reads(self, step: int) -> dict[str, Blend]:
        ema, ema_of_ema = self.state_names()
        return {"dema": Blend(ema, 1.0, ema, ema_of_ema), **super().reads(step)}
