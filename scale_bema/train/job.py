"""What one rank of a running job holds, which the loop, evaluation and checkpoints share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from scale_bema.batches import GlobalBatch
from scale_bema.checkpoint.trainer_state import LoRARecord
from scale_bema.data import Data
from scale_bema.data.store import Examples
from scale_bema.export.model_format import ModelFormat
from scale_bema.hook import BEMA
from scale_bema.train.backends.base import TrainBackend
from scale_bema.train.backends.batching import MicroBatches
from scale_bema.train.resolve import ResolvedConfig


@dataclass(frozen=True)
class Batch:
    """What a rank has of a global batch: its own share, and the sizes of the whole."""

    share: MicroBatches
    lengths: np.ndarray
    """The length of every example in the global batch."""
    loss_tokens: int
    """The global batch's tokens that have a loss."""


@dataclass
class Job:
    config: ResolvedConfig
    folder: Path
    data: Data
    tokenizer: Any
    model_config: Any
    backend: TrainBackend
    model_format: ModelFormat
    lora: LoRARecord | None = None
    bema: BEMA | None = None
    step: int = 0
    """Batches trained on, including any that an overflow made the optimizer skip."""
    examples: int = 0
    """Examples trained on, which is the position in the data order."""
    saved_step: int | None = None
    """The step of the newest checkpoint in `folder`, which may still be on its way to disk."""
    resume_from_history: list[str] = field(default_factory=list)
    """Every `--resume_from` that the run has been launched with."""

    def batch(self, examples: Examples, rows: ArrayLike) -> Batch:
        """The batch of these `rows`. This rank reads the tokens of its own share only."""
        rows, pad_id = np.asarray(rows), self.tokenizer.eos_token_id or 0

        def collate(places: list[int]) -> GlobalBatch:
            return GlobalBatch.collate(examples.take(rows[places]), pad_id)

        lengths = examples.lengths(rows)
        share = self.backend.batching.micro_batches(lengths, collate, self.data.longest)
        return Batch(share, lengths, int(examples.loss_tokens(rows).sum()))
