"""What each method keeps, how an update moves it, and how it is read. No tensor is touched here.

Every formula is a `Blend` of named tensors, so the hook, `scale-bema export` and
`scale-bema average` run the same few lines, and one kernel serves all methods.
"""

from dataclasses import dataclass
from typing import NamedTuple

from scale_bema.averaging.config import BEMAConfig

THETA, THETA0 = "theta", "theta0"


class Blend(NamedTuple):
    """base + alpha·(plus − minus), where each is the name of θ or of a tensor of the state."""

    base: str
    alpha: float = 0.0
    plus: str = THETA
    minus: str = THETA0

    @property
    def terms(self) -> tuple[str, ...]:
        """At α = 0 it is the base alone, whatever the other two hold."""
        return (self.base, self.plus, self.minus) if self.alpha else (self.base,)


LIVE = Blend(THETA)


class Move(NamedTuple):
    """state ← state + beta·(toward − state)"""

    state: str
    toward: Blend
    beta: float


@dataclass(frozen=True)
class Rule:
    """One average. All its tensors start as θ₀."""

    config: BEMAConfig
    prefix: str = ""
    """Keeps its tensors apart from those of the run's other averages."""

    @property
    def kept(self) -> tuple[str, ...]:
        return {
            "bema": (self._ema, THETA0),
            "ema": (self._ema,),
            "ouema": (self._ouema, THETA0),
            "dema": (self._ema, self._ema_of_ema),
        }[self.config.method]

    def moves(self, step: int) -> list[Move]:
        """An update after `step` applied steps, in order."""
        beta = self.config.beta(step)
        if self.config.method == "ouema":
            alpha = self.config.alpha(step)  # (θ − α·θ₀)/(1 − α) = θ + α/(1 − α)·(θ − θ₀)
            return [Move(self._ouema, Blend(THETA, alpha / (1 - alpha)), beta)]
        moves = [Move(self._ema, LIVE, beta)]
        if self.config.method == "dema":
            moves.append(Move(self._ema_of_ema, self.ema(), beta))
        return moves

    def result(self, step: int) -> Blend:
        """The method's weights after `step` applied steps."""
        match self.config.method:
            case "bema":
                return self.ema(self.config.alpha(step))
            case "ema":
                return self.ema()
            case "ouema":
                return Blend(self._ouema)
            case "dema":
                return Blend(self._ema, 1.0, self._ema, self._ema_of_ema)

    def ema(self, alpha: float = 0.0) -> Blend:
        """EMA + α·(θ − θ₀)"""
        return Blend(self._ema, alpha)

    @property
    def _ema(self) -> str:
        return f"{self.prefix}ema"

    @property
    def _ema_of_ema(self) -> str:
        return f"{self.prefix}ema_of_ema"

    @property
    def _ouema(self) -> str:
        return f"{self.prefix}ouema"
