"""A micro-batch as one row of examples end to end, and what each parallel rank sees of it."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import torch
from jaxtyping import Float, Float32, Int32, Int64
from torch import Tensor
from torch.nn.functional import pad

from scale_bema.batches.balance import pack_rows
from scale_bema.batches.data_parallel import MicroBatch, check_log_probs, weighted_loss
from scale_bema.batches.fields import Checked, require_positive, require_rank
from scale_bema.batches.model_parallel import ContextBatch, StageInput, context_part
from scale_bema.batches.rows import FILLER_LEN, PaddedBatch, round_up
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout

CuSeqlens = Annotated[Int32[Tensor, " bounds"], "0, then where each example ends in the whole row"]
_PER_POSITION = ("tokens", "position_ids", "targets", "loss_weights")


def example_multiple(layout: Layout) -> int:
    """Each packed example is padded to a multiple of this, since context ranks split each one."""
    return 2 * layout.context if layout.context > 1 else 1


def usable_tokens(max_tokens: int, multiple: int) -> int:
    """The widest row within a budget, where widths are rounded up to `multiple`."""
    require_positive("max_tokens", max_tokens)
    return max(1, max_tokens // multiple) * multiple


@dataclass(frozen=True, eq=False)
class PackedBatch(Checked):
    """The examples of one forward pass, in one row. None may attend to another.

    Padding at the row's end takes the form of further examples, which have no loss.
    """

    tokens: Annotated[Int64[Tensor, "batch seq_len"], "one row; examples end to end"]
    position_ids: Annotated[Int64[Tensor, "batch seq_len"], "from 0 in each example"]
    targets: Annotated[Int64[Tensor, "batch seq_len"], "the next token of the same example"]
    loss_weights: Annotated[
        Float32[Tensor, "batch seq_len"], "aligned with targets; 0 on prompt and padding"
    ]
    token_mask: Annotated[Int64[Tensor, "batch seq_len"], "0 on padding; no attention mask"]
    cu_seqlens: CuSeqlens

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokens.device.type != "cpu":  # Reading values would stall an accelerator.
            return
        bounds = self.cu_seqlens.tolist()
        if bounds[:1] + bounds[-1:] != [0, self.seq_len] or (self.cu_seqlens.diff() < 1).any():
            raise InputError(
                f"PackedBatch.cu_seqlens: expected a rise from 0 to seq_len={self.seq_len}, got "
                f"{self.cu_seqlens}."
            )
        if not torch.equal(self.position_ids, _position_ids(self.cu_seqlens)):
            raise InputError(
                "PackedBatch.position_ids: expected 0, 1, 2 and so on in each example."
            )

    @classmethod
    def of(cls, batch: PaddedBatch, layout: Layout, seq_len: int | None = None) -> Self:
        """The rows of `batch` without their padding, in a row of `seq_len` positions.

        By default that is the least multiple of `layout.seq_multiple` that holds them.
        """
        multiple = example_multiple(layout)
        real = batch._real_lengths()
        lengths = (real + multiple - 1) // multiple * multiple
        micro = batch._as(MicroBatch).pad_width(round_up(batch.seq_len, multiple))
        kept, used = micro.position_ids < lengths[:, None], int(lengths.sum())
        seq_len = seq_len or round_up(max(used, FILLER_LEN), layout.seq_multiple)
        if seq_len < used or seq_len % layout.seq_multiple:
            raise InputError(
                f"seq_len: expected a multiple of {layout.seq_multiple} that is at least {used}, "
                f"got {seq_len}."
            )
        # The padding at the end is cut into pieces no longer than the rows of `batch`, so that no
        # position id is beyond what the model takes.
        ends = [*lengths[real > 0].cumsum(0).tolist(), *range(used, seq_len, micro.seq_len)[1:]]
        cu_seqlens = torch.tensor(sorted({0, *ends, seq_len}), dtype=torch.int32)

        def row(padded: Tensor, filler: int = 0) -> Tensor:
            return pad(padded[kept], (0, seq_len - used), value=filler)[None]

        return cls(
            tokens=row(micro.tokens, batch.pad_id),
            position_ids=_position_ids(cu_seqlens),
            targets=row(micro.targets, batch.pad_id),
            loss_weights=row(micro.loss_weights),
            token_mask=row(micro.attention_mask.long()),
            cu_seqlens=cu_seqlens,
        )

    @property
    def seq_len(self) -> int:
        return self.tokens.shape[1]

    def loss_sum(self, token_log_probs: Float[Tensor, "batch seq_len"]) -> Float[Tensor, ""]:
        """The summed loss, given `token_log_probs[0, i] = log p(targets[0, i])`."""
        sizes = {"batch": 1, "seq_len": self.seq_len}
        check_log_probs("PackedBatch.loss_sum", token_log_probs, sizes)
        return weighted_loss(token_log_probs, self.loss_weights)

    def _required_sizes(self) -> dict[str, int]:
        return {"batch": 1}


def pack(
    batch: PaddedBatch,
    layout: Layout,
    data_rank: int,
    max_tokens: int,
    *,
    count_multiple: int = 1,
    width_multiple: int = 1,
) -> list[PackedBatch]:
    """One data-parallel rank's micro-batches of the global `batch`, of up to `max_tokens` each.

    All ranks get the same number, a multiple of `count_multiple`. An example that is longer than
    the budget has a row to itself. In a pipeline, all of a rank's rows are equally wide.
    """
    lengths = np.array(batch._real_lengths().tolist(), np.int64)
    plan = plan_packing(lengths, layout, data_rank, max_tokens, count_multiple, width_multiple)
    return [PackedBatch.of(batch[rows], layout, width) for rows, width in plan]


def plan_packing(
    lengths: np.ndarray,
    layout: Layout,
    data_rank: int,
    max_tokens: int,
    count_multiple: int,
    width_multiple: int,
) -> list[tuple[list[int], int]]:
    """The examples and the width of each micro-batch that `pack` makes, from the lengths alone."""
    require_rank("data_rank", data_rank, layout.data)
    require_positive("count_multiple", count_multiple)
    require_positive("width_multiple", width_multiple)
    multiple = math.lcm(layout.seq_multiple, width_multiple)
    if layout.context > 1:
        lengths = lengths + -lengths % example_multiple(layout)
    # Bins come fullest first and go to the ranks in turn, so the ranks get about equal tokens.
    budget, wanted = usable_tokens(max_tokens, multiple), slice(data_rank, None, layout.data)
    mine = pack_rows(lengths, budget, layout.data * count_multiple, wanted)
    widths = [round_up(max(FILLER_LEN, int(lengths[rows].sum())), multiple) for rows in mine]
    if layout.pipeline > 1:  # Stages size their receive buffers once for all micro-batches.
        widths = [max(widths)] * len(widths)
    return list(zip(mine, widths, strict=True))


@dataclass(frozen=True, eq=False)
class PackedContextBatch(ContextBatch):
    """A context rank's positions: its two chunks of each example, as in Megatron's `thd` format."""

    tokens: Annotated[Int64[Tensor, "batch local_seq_len"], "chunks r and 2·CP−1−r of each example"]
    position_ids: Annotated[Int64[Tensor, "batch local_seq_len"], "places in the whole example"]
    cu_seqlens: CuSeqlens
    max_seqlen: int
    """The longest example's length, before it is split."""

    @classmethod
    def of(cls, micro: PackedBatch, layout: Layout, context_rank: int) -> Self:  # type: ignore[override]
        require_rank("context_rank", context_rank, layout.context)
        lengths = micro.cu_seqlens.diff().tolist()
        if any(length % example_multiple(layout) for length in lengths):
            raise InputError(f"These examples were not packed for {layout}: {lengths!s:.80}.")
        examples = torch.arange(micro.seq_len)[None].split(lengths, dim=1)
        mine = torch.cat([context_part(example, layout, context_rank)[0] for example in examples])
        return cls(
            **{name: getattr(micro, name)[:, mine] for name in _PER_POSITION},
            cu_seqlens=micro.cu_seqlens,
            max_seqlen=max(lengths),
            layout=layout,
            batch_size=1,
            seq_len=micro.seq_len,
        )


@dataclass(frozen=True, eq=False)
class PackedStageInput(StageInput):
    """What a pipeline stage takes from a packed batch. Every stage's attention needs the bounds."""

    cu_seqlens: CuSeqlens
    max_seqlen: int

    @classmethod
    def of(cls, batch: PackedContextBatch, *, first: bool, last: bool) -> Self:  # type: ignore[override]
        return cls(
            **cls._stage_fields(batch, first=first, last=last),
            cu_seqlens=batch.cu_seqlens,
            max_seqlen=batch.max_seqlen,
        )


def _position_ids(cu_seqlens: Tensor) -> Tensor:
    starts = cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())
    return (torch.arange(len(starts)) - starts)[None]
