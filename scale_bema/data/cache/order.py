"""The data order, with each epoch's shuffle stored, so that a relaunch need not sort it again."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scale_bema.data.cache import entries
from scale_bema.data.order import Order, shuffle
from scale_bema.errors import CheckpointError
from scale_bema.provenance.launch import global_rank

MIN_STORED = 2048
"""Fewer examples are sorted in no time, and may be run for thousands of epochs."""


@dataclass(frozen=True)
class StoredOrder(Order):
    """Each index is stored beside its complement, by which damage shows."""

    root: Path

    def _slice(self, epoch: int, positions: slice) -> np.ndarray:
        indices, complements = super()._slice(epoch, positions).T
        if (indices == ~complements).all():
            return indices
        entries.discard(self._entry(epoch))
        return shuffle(self.size, self.seed, epoch)[positions]

    def _shuffle(self, epoch: int) -> np.ndarray:
        def pairs() -> np.ndarray:
            indices = shuffle(self.size, self.seed, epoch).astype("<i8")
            return np.stack([indices, ~indices], axis=1)

        def write(folder: Path) -> entries.Facts:
            pairs().tofile(folder / "order")
            return {}

        entry = self._entry(epoch)
        with suppress(OSError, CheckpointError):  # A cache that cannot take it costs only time.
            if self.size >= MIN_STORED and global_rank() == 0:
                entries.read_or_make(entry, write)
            if entries.read(entry) is not None:
                return entries.mapped(entry / "order", "<i8").reshape(-1, 2)
        return pairs()

    def _entry(self, epoch: int) -> Path:
        return self.root / f"order-{self.size}-{self.seed}-{epoch}"
