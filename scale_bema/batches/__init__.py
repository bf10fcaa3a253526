"""Typed batches, and what a rank of each parallel group sees of them."""

from scale_bema.batches.data_parallel import GlobalBatch, MicroBatch, RankBatch, ScoredBatch
from scale_bema.batches.describe import FieldShape, describe_shapes
from scale_bema.batches.example import Example
from scale_bema.batches.generation import GeneratedBatch, PromptBatch
from scale_bema.batches.model_parallel import (
    ContextBatch,
    LogitChunk,
    StageActivation,
    StageInput,
    TensorRankView,
)
from scale_bema.batches.packed import PackedBatch, PackedContextBatch, PackedStageInput, pack
from scale_bema.batches.rl import RLBatch

__all__ = [
    "ContextBatch",
    "Example",
    "FieldShape",
    "GeneratedBatch",
    "GlobalBatch",
    "LogitChunk",
    "MicroBatch",
    "PackedBatch",
    "PackedContextBatch",
    "PackedStageInput",
    "PromptBatch",
    "RLBatch",
    "RankBatch",
    "ScoredBatch",
    "StageActivation",
    "StageInput",
    "TensorRankView",
    "describe_shapes",
    "pack",
]
