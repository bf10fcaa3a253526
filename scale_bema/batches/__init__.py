"""Typed batches, and what a rank of each parallel group sees of them.

    data_parallel    GlobalBatch -> RankBatch -> MicroBatch: a step, a rank's share, a forward pass
    packed           the same step as rows of examples end to end
    model_parallel   what a context, tensor or pipeline rank holds of a micro-batch
    generation       to and from left-padded prompts
    describe         the table of shapes that `scale-bema shapes` prints

These build on `fields` (what a field's annotation means), `rows` (the operations on padded
batches) and `balance` (which rank takes which rows).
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
