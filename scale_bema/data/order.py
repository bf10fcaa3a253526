"""The order in which examples are trained on."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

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
        require_range(start, count)
        taken: list[int] = []
        while len(taken) < count:
            epoch, offset = divmod(start + len(taken), self.size)
            taken += self._slice(epoch, slice(offset, offset + count - len(taken))).tolist()
        return taken

    def _slice(self, epoch: int, positions: slice) -> np.ndarray:
        if epoch not in self._latest:
            self._latest.clear()
            self._latest[epoch] = self._shuffle(epoch)
        return self._latest[epoch][positions]

    def _shuffle(self, epoch: int) -> np.ndarray:
        return shuffle(self.size, self.seed, epoch)

    @cached_property
    def _latest(self) -> dict[int, np.ndarray]:
        """The shuffle in use, by its epoch. A run may draw from many orders in turn."""
        return {}


def require_range(start: int, count: int) -> None:
    if start < 0 or count < 0:
        raise InputError(f"start and count cannot be negative, but are {start} and {count}.")


@lru_cache(maxsize=2)
def shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    """Indices sorted by a hash of each.

    NumPy and torch may change their generators in any release, and a resumed run would then
    repeat some examples and miss others. SHAKE is a standard, so its stream is fixed.
    """
    stream = hashlib.shake_128(f"order 1, seed {seed}, epoch {epoch}".encode()).digest(8 * size)
    return np.argsort(np.frombuffer(stream, dtype="<u8"), kind="stable")
