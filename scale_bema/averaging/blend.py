"""The one formula behind every read and update, over named tensors. No tensor is touched here.

The hook, `scale-bema export` and `scale-bema average` therefore share each method's few lines, and
one kernel serves all methods.
"""

from typing import NamedTuple

THETA, THETA0 = "theta", "theta0"


class Blend(NamedTuple):
    """base + alpha·(plus − minus) + pull·(minus − base)

    Each of the three is the name of θ or of a tensor of the state. Only reads have a `pull`.
    """

    base: str
    alpha: float = 0.0
    plus: str = THETA
    minus: str = THETA0
    pull: float = 0.0

    @property
    def terms(self) -> tuple[str, ...]:
        """The tensors to read. Those that have no weight need not exist."""
        return (self.base, self.plus, self.minus) if self.alpha or self.pull else (self.base,)


LIVE = Blend(THETA)


class Update(NamedTuple):
    """state ← state + beta·(target − state)"""

    state: str
    target: Blend
    beta: float
