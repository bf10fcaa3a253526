"""Dividing a step into this rank's micro-batches, packed or padded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from scale_bema.batches import GlobalBatch, MicroBatch, PackedBatch, RankBatch
from scale_bema.batches.balance import balance_rows
from scale_bema.batches.data_parallel import rows_per_rank
from scale_bema.batches.packed import plan_packing
from scale_bema.batches.rows import round_up
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from scale_bema.train.settings import ResolvedSettings

MicroBatches = list[MicroBatch] | list[PackedBatch]
Collate = Callable[[list[int]], GlobalBatch]
"""Reads and pads the examples at the given indices of a step's global batch."""

GPU_WIDTH_MULTIPLE = 128
"""With few distinct widths, kernels are not planned anew for each micro-batch."""


@dataclass(frozen=True)
class Batching:
    """Every rank plans the whole step from its examples' lengths, and reads only its own share."""

    layout: Layout
    data_rank: int
    micro_batch_size: int
    packing: bool
    max_tokens: int | None
    count_multiple: int = 1
    """The number of micro-batches must be a multiple of this."""
    width_multiple: int = 1
    obstacle: str | None = None
    """Why the model cannot be packed. None if it can be, or if packing is off."""

    @classmethod
    def of(
        cls,
        settings: ResolvedSettings,
        data_rank: int,
        obstacle: str | None,
        count_multiple: int = 1,
    ) -> Self:
        return cls(
            settings.layout,
            data_rank,
            settings.micro_batch_size,
            settings.packing and not obstacle,
            settings.max_tokens_per_micro_batch,
            count_multiple,
            GPU_WIDTH_MULTIPLE if torch.cuda.is_available() else 1,
            obstacle if settings.packing else None,
        )

    def micro_batches(self, lengths: np.ndarray, collate: Collate, longest: int) -> MicroBatches:
        """This rank's part of a step whose examples have `lengths`. Only that part is collated.

        All ranks get the same number of micro-batches, so none is left waiting in a collective.
        `longest` is the length of the longest training example.
        """
        longest = int(lengths.max(initial=longest))
        divide = self._packed if self.packing else self._padded
        return divide(lengths, collate, longest)

    def _packed(self, lengths: np.ndarray, collate: Collate, longest: int) -> list[PackedBatch]:
        layout, budget = self.layout, self.budget(longest)
        plan = plan_packing(
            lengths, layout, self.data_rank, budget, self.count_multiple, self.width_multiple
        )
        # The padding at a row's end is cut into pieces as long as the step's longest example.
        mine = collate([row for rows, _ in plan for row in rows]).pad_width(int(lengths.max()))
        indices = torch.arange(len(mine)).split([len(rows) for rows, _ in plan])
        return [
            PackedBatch.of(mine[rows], layout, width)
            for rows, (_, width) in zip(indices, plan, strict=True)
        ]

    def _padded(self, lengths: np.ndarray, collate: Collate, longest: int) -> list[MicroBatch]:
        layout, size = self.layout, self.micro_batch_size
        mine = collate(balance_rows(lengths, layout.data, self.data_rank))
        rows = rows_per_rank(len(lengths), layout, size * self.count_multiple)
        # Rows without a loss fill this rank's share up to whole micro-batches.
        share = RankBatch.concatenate([mine]).pad_rows(rows)
        # Padding beyond the longest example could exceed the model's maximum position.
        widest = round_up(longest, layout.seq_multiple)
        multiple = math.lcm(layout.seq_multiple, self.width_multiple)
        return [
            micro.pad_width(min(round_up(micro.seq_len, multiple), widest))
            for micro in share.micro_batches(size, layout)
        ]

    def budget(self, longest: int) -> int:
        """The tokens in a packed micro-batch. By default as many as in the widest padded one."""
        padded = self.micro_batch_size * round_up(longest, self.layout.seq_multiple)
        multiple = math.lcm(self.layout.seq_multiple, self.width_multiple)
        return self.max_tokens or round_up(padded, multiple)

    def require_packing(self) -> None:
        if self.obstacle:
            raise InputError(
                f"This model cannot be packed, because {self.obstacle}. Leave out packing and "
                f"max_tokens_per_micro_batch."
            )

    def notes(self, longest: int) -> list[str]:
        if self.obstacle:
            return [
                f"This model runs unpacked, in padded micro-batches of {self.micro_batch_size} "
                f"examples, because {self.obstacle}."
            ]
        if self.max_tokens and self.max_tokens < longest:
            return [
                f"An example of more than max_tokens_per_micro_batch={self.max_tokens} tokens is "
                f"not cut, but runs alone. The longest has {longest}."
            ]
        return []

    def as_settings(self) -> dict[str, Any]:
        """The batching as settings, which a resumed run keeps."""
        max_tokens = self.max_tokens if self.packing else None
        return {"packing": self.packing, "max_tokens_per_micro_batch": max_tokens}
