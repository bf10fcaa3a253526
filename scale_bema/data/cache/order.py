"""The data order, with each epoch's shuffle sorted by one process and memory-mapped by all."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scale_bema.data.cache.checked_file import Damaged, Writer
from scale_bema.data.cache.once import read_or_make
from scale_bema.data.order import Order, shuffle
from scale_bema.data.store import Array

MIN_STORED = 2048
"""Fewer examples are sorted in no time, and may be run for thousands of epochs."""


@dataclass(frozen=True)
class StoredOrder(Order):
    folder: Path

    def _slice(self, epoch: int, positions: slice) -> np.ndarray:
        try:
            return super()._slice(epoch, positions)
        except Damaged as damage:
            with suppress(OSError):
                damage.discard()
            self._latest[epoch] = super()._shuffle(epoch)
            return super()._slice(epoch, positions)

    def _shuffle(self, epoch: int) -> Array:
        def write(writer: Writer) -> None:
            writer.add("order", shuffle(self.size, self.seed, epoch).astype("<i8").tobytes())

        if self.size >= MIN_STORED:
            path = self.folder / f"order-{self.size}-{self.seed}-{epoch}"
            with suppress(OSError, Damaged):  # A folder that cannot take it costs only time.
                return read_or_make(path, write, lambda file: file.array("order", "<i8"))
        return super()._shuffle(epoch)
