"""Linear combinations of named tensors, in which every method states its updates and its reads.

No tensor is touched here. The hook, `scale-bema export` and `scale-bema average` therefore share
each method's few lines, and one kernel serves all methods. BEMA's read, EMA + α·(θ − θ₀), is
`Blend("ema", (Move(α, THETA, THETA0),))`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

THETA, THETA0 = "theta", "theta0"


class Move(NamedTuple):
    """alpha·(plus − minus), where `minus` is a tensor of the state, and so fp32."""

    alpha: float
    plus: str = THETA
    minus: str = THETA0


class Blend(NamedTuple):
    """A base plus some moves. Each name is that of θ or of a tensor of the state."""

    base: str
    moves: tuple[Move, ...] = ()

    @classmethod
    def of(cls, shares: Mapping[str, float]) -> "Blend":
        """The blend that gives each tensor its share. The shares add up to 1."""
        used = {name: share for name, share in shares.items() if share}
        # The base becomes each move's `minus`, so it is a tensor of the state if there is one.
        base = next((name for name in used if name != THETA), THETA)
        return cls(base, tuple(Move(used[name], name, base) for name in used if name != base))

    def moved(self, alpha: float, plus: str = THETA, minus: str = THETA0) -> "Blend":
        """This blend plus one more move. A move of zero is left out: its tensors may not exist."""
        return Blend(self.base, (*self.moves, Move(alpha, plus, minus))) if alpha else self

    @property
    def terms(self) -> tuple[str, ...]:
        """The tensors to read: the base, then each move's plus and minus."""
        return self.base, *(name for move in self.moves for name in (move.plus, move.minus))

    @property
    def alphas(self) -> tuple[float, ...]:
        return tuple(move.alpha for move in self.moves)

    def shares(self) -> dict[str, float]:
        """The coefficient of each tensor."""
        shares = defaultdict(float, {self.base: 1.0})
        for alpha, plus, minus in self.moves:
            shares[plus] += alpha
            shares[minus] -= alpha
        return shares


LIVE = Blend(THETA)


def mixed(parts: Mapping[Blend, float]) -> Blend:
    """The mean of several blends, whose weights add up to 1 and may be negative."""
    shares: dict[str, float] = defaultdict(float)
    for blend, weight in parts.items():
        for name, share in blend.shares().items():
            shares[name] += weight * share
    return Blend.of(shares)


class Update(NamedTuple):
    """state ← state + beta·(target − state). The target has at most one move."""

    state: str
    target: Blend
    beta: float

    @property
    def alpha(self) -> float:
        """The size of the target's move, or 0."""
        if len(self.target.moves) > 1:
            raise NotImplementedError(f"No kernel updates toward several moves: {self.target}")
        return sum(self.target.alphas)
