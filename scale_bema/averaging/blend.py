"""The one formula behind every read and update, over named tensors. No tensor is touched here.

The hook, `scale-bema export` and `scale-bema average` therefore share each method's few lines, and
one kernel serves all methods.
"""

from typing import NamedTuple

THETA, THETA0 = "theta", "theta0"


class Blend(NamedTuple):
    """base + alpha·(plus − minus), where each is the name of θ or of a tensor of the state."""

    base: str
    alpha: float = 0.0
    plus: str = THETA
    minus: str = THETA0

    @property
    def terms(self) -> tuple[str, ...]:
        """The tensors to read. At α = 0 that is the base alone, so the others need not exist."""
        return (self.base, self.plus, self.minus) if self.alpha else (self.base,)


LIVE = Blend(THETA)


class Update(NamedTuple):
    """state ← state + beta·(target − state)"""

    state: str
    target: Blend
    beta: float
