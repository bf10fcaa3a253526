"""Typed batches, and what a rank of each parallel group sees of them.

A step's `GlobalBatch` is divided into a `RankBatch` for each data-parallel rank, and that into a
`MicroBatch` for each forward pass. With packing, it is divided straight into `PackedBatch`es.
"""

from scale_bema.batches.data_parallel import (
    Example,
    GlobalBatch,
    MicroBatch,
    RankBatch,
    RLBatch,
    ScoredBatch,
)
from scale_bema.batches.describe import FieldShape, describe_shapes
from scale_bema.batches.generation import GeneratedBatch, PromptBatch
from scale_bema.batches.model_parallel import (
    ContextBatch,
    LogitChunk,
    StageActivation,
    StageInput,
    TensorRankView,
)
from scale_bema.batches.packed import PackedBatch, PackedContextBatch, PackedStageInput, pack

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
