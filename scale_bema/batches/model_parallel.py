"""What a context, tensor and pipeline rank sees of a micro-batch.

Each view works out its sizes from the layout, so building one around a real rank's tensors
checks them.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from jaxtyping import Float, Float32, Int64
from torch import Tensor

from scale_bema.batches.data_parallel import MicroBatch, check_log_probs, weighted_loss
from scale_bema.batches.fields import Checked, require_rank
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout


def local_seq_len(seq_len: int, layout: Layout) -> int:
    """The positions that one context rank holds."""
    if seq_len % layout.seq_multiple:
        raise InputError(
            f"seq_len: expected a multiple of {layout.seq_multiple} for {layout}, got {seq_len}."
        )
    return seq_len // layout.context


def hidden_seq_len(seq_len: int, layout: Layout) -> int:
    """The positions that one rank holds between layers."""
    return local_seq_len(seq_len, layout) // (layout.tensor if layout.sequence_parallel else 1)


def context_part(whole: Tensor, layout: Layout, context_rank: int) -> Tensor:
    """Cut the positions into 2·CP chunks, and keep the `context_rank`-th from each end."""
    if layout.context == 1:
        return whole
    chunks = whole.chunk(2 * layout.context, dim=1)
    return torch.cat([chunks[context_rank], chunks[-1 - context_rank]], dim=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class ParallelView(Checked):
    """Part of a micro-batch of `batch_size` rows and `seq_len` positions, divided by `layout`."""

    layout: Layout
    batch_size: int
    seq_len: int

    def _required_sizes(self) -> dict[str, int]:
        return {
            "batch": self.batch_size,
            "local_seq_len": local_seq_len(self.seq_len, self.layout),
            "hidden_seq_len": hidden_seq_len(self.seq_len, self.layout),
        }

    def _view_fields(self) -> dict[str, Any]:
        """The arguments for building another view of the same micro-batch."""
        return {"layout": self.layout, "batch_size": self.batch_size, "seq_len": self.seq_len}


@dataclass(frozen=True, eq=False)
class ContextBatch(ParallelView):
    """A context rank's positions.

    The sequence is cut into 2·CP chunks, and rank r takes the r-th from each end. Late positions
    attend to more than early ones, so this gives all ranks equal work. Targets are shifted before
    the cut, since a chunk's last target lies in another rank's chunk.
    """

    tokens: Annotated[Int64[Tensor, "batch local_seq_len"], "chunks r and 2·CP−1−r of the row"]
    position_ids: Annotated[Int64[Tensor, "batch local_seq_len"], "places in the whole row"]
    targets: Annotated[Int64[Tensor, "batch local_seq_len"], "the token after each position"]
    loss_weights: Annotated[
        Float32[Tensor, "batch local_seq_len"], "aligned with targets; 0 on prompt and padding"
    ]

    @classmethod
    def of(cls, micro: MicroBatch, layout: Layout, context_rank: int) -> Self:
        require_rank("context_rank", context_rank, layout.context)
        local_seq_len(micro.seq_len, layout)  # Raises unless the sequence divides evenly.
        return cls(
            tokens=context_part(micro.tokens, layout, context_rank),
            position_ids=context_part(micro.position_ids, layout, context_rank),
            targets=context_part(micro.targets, layout, context_rank),
            loss_weights=context_part(micro.loss_weights, layout, context_rank),
            layout=layout,
            batch_size=len(micro),
            seq_len=micro.seq_len,
        )

    def loss_sum(self, token_log_probs: Float[Tensor, "batch local_seq_len"]) -> Float[Tensor, ""]:
        """This rank's part of the summed loss. The context group's parts add up to the whole."""
        sizes = {"batch": self.batch_size, "local_seq_len": self.tokens.shape[1]}
        check_log_probs("ContextBatch.loss_sum", token_log_probs, sizes)
        return weighted_loss(token_log_probs, self.loss_weights)


@dataclass(frozen=True, eq=False)
class TensorRankView(ParallelView):
    """A tensor rank's logits: its context rank's positions, for a slice of the vocabulary."""

    logits: Annotated[
        Float[Tensor, "batch local_seq_len local_vocab"],
        "aligned with targets; vocabulary padded at its end",
    ]
    padded_vocab_size: int

    @classmethod
    def of(cls, logits: Tensor, batch: ParallelView, padded_vocab_size: int) -> Self:
        """Check `logits` against the `ContextBatch` or `StageInput` that they came from."""
        return cls(logits, padded_vocab_size, **batch._view_fields())

    def _required_sizes(self) -> dict[str, int]:
        if self.padded_vocab_size % self.layout.tensor:
            raise InputError(
                f"TensorRankView.padded_vocab_size: expected a multiple of {self.layout.tensor}, "
                f"the tensor-parallel size, got {self.padded_vocab_size}."
            )
        local_vocab = self.padded_vocab_size // self.layout.tensor
        return super()._required_sizes() | {"local_vocab": local_vocab}


@dataclass(frozen=True, eq=False)
class LogitChunk(Checked):
    """A tensor rank's logits at some of the positions with a loss. The trainer holds no more."""

    logits: Annotated[Float[Tensor, "chunk_len local_vocab"], "only positions that have a loss"]
    targets: Annotated[Int64[Tensor, " chunk_len"], "ids in the whole vocabulary"]


@dataclass(frozen=True, eq=False)
class StageInput(ParallelView):
    """What a pipeline stage takes from the batch. A stage in the middle takes nothing."""

    tokens: Annotated[Int64[Tensor, "batch local_seq_len"] | None, "first stage only"]
    position_ids: Annotated[Int64[Tensor, "batch local_seq_len"] | None, "first stage only"]
    targets: Annotated[Int64[Tensor, "batch local_seq_len"] | None, "last stage only"]
    loss_weights: Annotated[Float32[Tensor, "batch local_seq_len"] | None, "last stage only"]

    def __post_init__(self) -> None:
        super().__post_init__()
        for one, other in (("tokens", "position_ids"), ("targets", "loss_weights")):
            if (getattr(self, one) is None) != (getattr(self, other) is None):
                raise InputError(f"StageInput: expected both {one} and {other}, or neither.")

    @classmethod
    def of(cls, batch: ContextBatch, *, first: bool, last: bool) -> Self:
        """`first` and `last` describe the model chunk: a virtual pipeline gives a rank several."""
        return cls(**cls._stage_fields(batch, first=first, last=last))

    @staticmethod
    def _stage_fields(batch: ContextBatch, *, first: bool, last: bool) -> dict[str, Any]:
        return batch._view_fields() | {
            "tokens": batch.tokens if first else None,
            "position_ids": batch.position_ids if first else None,
            "targets": batch.targets if last else None,
            "loss_weights": batch.loss_weights if last else None,
        }


@dataclass(frozen=True, eq=False)
class StageActivation(ParallelView):
    """The hidden states that one pipeline stage sends to the next."""

    hidden: Annotated[
        Float[Tensor, "hidden_seq_len batch hidden_size"],
        "sequence first; split over TP with sequence parallelism",
    ]
    hidden_size: int

    @classmethod
    def of(cls, hidden: Tensor, batch: ParallelView, hidden_size: int) -> Self:
        """Check `hidden` against the `ContextBatch` or `StageInput` that it came from."""
        return cls(hidden, hidden_size, **batch._view_fields())

    def _required_sizes(self) -> dict[str, int]:
        return super()._required_sizes() | {"hidden_size": self.hidden_size}
