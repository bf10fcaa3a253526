"""What one rank of a running job holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scale_bema.batches import Example, GlobalBatch
from scale_bema.data import Data
from scale_bema.export.model_format import ModelFormat
from scale_bema.hook import BEMA
from scale_bema.run_folder.frozen_base import LoRARecord
from scale_bema.train.backends.base import TrainBackend
from scale_bema.train.backends.batching import MicroBatches
from scale_bema.train.config import ResolvedConfig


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
    """The position in the data order."""
    saved_step: int | None = None
    """The step of the newest checkpoint in `folder`, which may still be on its way to disk."""
    resumed_from: list[str] = field(default_factory=list)
    """Every `--resume_from` that the run has obeyed."""

    def batch(self, examples: Sequence[Example]) -> tuple[GlobalBatch, MicroBatches]:
        """The whole batch and this rank's micro-batches, worked out alike on every rank."""
        whole = GlobalBatch.collate(examples, self.tokenizer.eos_token_id or 0)
        return whole, self.backend.batching.micro_batches(whole, self.data.longest)
