"""The Ornstein-Uhlenbeck EMA: an EMA of (θ − α·θ₀)/(1 − α)."""

from scale_bema.averaging.blend import THETA, THETA0, Blend, Update
from scale_bema.averaging.methods.base import Clock, Method
from scale_bema.errors import InputError


class OUEMA(Method):
    name = "ouema"
    offers = ("ouema",)

    def check(self) -> None:
        first = self.config.update_after + self.config.update_freq
        if (alpha := self.config.alpha(first)) >= 1:
            raise InputError(
                f"ouema divides by 1 − α, and α is {alpha:g} at the first update "
                f"(t = {first}). It needs bias_power above 0 and lag + multiplier·t above 1."
            )

    def state_names(self) -> tuple[str, ...]:
        return self.own("ouema"), THETA0

    def updates(self, clock: Clock) -> list[Update]:
        alpha = self.config.alpha(clock.step)  # (θ − α·θ₀)/(1 − α) = θ + α/(1 − α)·(θ − θ₀)
        target = Blend(THETA).moved(alpha / (1 - alpha))
        return [Update(self.own("ouema"), target, self.config.beta(clock.step))]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        return Blend(self.own("ouema"))
