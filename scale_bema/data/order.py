"""The order in which examples are trained on."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from scale_bema.errors import InputError


@dataclass(frozen=True)
class Order:
    """An endless stream of the indices below `size`, shuffled anew for each epoch.

    It has no state and knows nothing of ranks, so a run's place in its data is one integer: the
    number of examples taken so far.
    """

    size: int
    seed: int

    def __post_init__(self) -> None:
        if self.size < 1:
            raise InputError(f"An order needs at least one example, not {self.size}.")

    def take(self, start: int, count: int) -> list[int]:
        """The `count` indices from position `start` on, running into the next epoch if need be."""
        if start < 0 or count < 0:
            raise InputError(f"start and count cannot be negative, but are {start} and {count}.")
        taken: list[int] = []
        while len(taken) < count:
            epoch, offset = divmod(start + len(taken), self.size)
            shuffled = _shuffle(self.size, self.seed, epoch)
            taken += shuffled[offset : offset + count - len(taken)].tolist()
        return taken


@lru_cache(maxsize=2)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    """Indices sorted by a hash of each.

    NumPy and torch may change their generators in any release, and a resumed run would then
    repeat some examples and miss others. SHAKE is a standard, so its stream is fixed.
    """
    stream = hashlib.shake_128(f"order 1, seed {seed}, epoch {epoch}".encode()).digest(8 * size)
    return np.argsort(np.frombuffer(stream, dtype="<u8"), kind="stable")
