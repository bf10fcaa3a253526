"""The bias-corrected EMA: EMA + α·(θ − θ₀), computed when it is read."""

from scale_bema.averaging.blend import THETA0, Blend
from scale_bema.averaging.methods.ema import EMA


class BEMA(EMA):
    name = "bema"

    def state_names(self) -> tuple[str, ...]:
        return (*super().state_names(), THETA0)

    def reads(self, step: int) -> dict[str, Blend]:
        return {"bema": Blend(self.own("ema"), self.config.alpha(step)), **super().reads(step)}

    def evaluated(self) -> tuple[str, ...]:
        return ("ema", "bema")
