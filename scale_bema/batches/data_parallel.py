"""The global batch, a data-parallel rank's share of it, a micro-batch and its log-probs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
import torch
from jaxtyping import Float, Float32, Int64, Integer
from torch import Tensor
from torch.nn.functional import pad

from scale_bema.batches.balance import balance_rows
from scale_bema.batches.fields import (
    Checked,
    check_argument,
    collate_fields,
    require_pad_id,
    require_positive,
    require_rank,
)
from scale_bema.batches.generation import PromptBatch, right_padded_fields
from scale_bema.batches.rows import FILLER_LEN, RESPONSE_ALIGNED, PaddedBatch, length_mask, round_up
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout

PerResponseToken = Annotated[Float[Tensor, "batch response_len"] | None, RESPONSE_ALIGNED]


@dataclass(frozen=True, eq=False)
class Example:
    """A tokenised prompt followed by its response, before any padding."""

    tokens: Sequence[int] | np.ndarray
    """The token ids of the prompt and the response."""

    prompt_len: int
    """Tokens before the response. At least 1, since nothing predicts a first token."""

    loss_mask: Sequence[float] | np.ndarray | None = None
    """The weight of each response token in the loss. None gives every one weight 1."""

    def __post_init__(self) -> None:
        if not 1 <= self.prompt_len < len(self.tokens):
            raise InputError(
                "An example needs a prompt and a response of at least one token each, but "
                f"prompt_len is {self.prompt_len} of {len(self.tokens)} tokens."
            )
        if self.loss_mask is not None and len(self.loss_mask) != self.response_len:
            raise InputError(
                f"Example.loss_mask: expected response_len={self.response_len} weights, "
                f"got {len(self.loss_mask)}."
            )

    @property
    def response_len(self) -> int:
        return len(self.tokens) - self.prompt_len


@dataclass(frozen=True, eq=False)
class GlobalBatch(PaddedBatch):
    """Every row of one optimizer step."""

    @classmethod
    def collate(cls, examples: Sequence[Example], pad_id: int, **fields: Any) -> Self:
        """Pad `examples` to the longest of them.

        `fields` are those that a subclass adds. A tensor may be given as a list of unpadded rows.
        """
        require_pad_id(pad_id)
        examples = list(examples)
        prompts = torch.tensor([example.prompt_len for example in examples], dtype=torch.int64)
        responses = torch.tensor([example.response_len for example in examples], dtype=torch.int64)
        seq_len = max([FILLER_LEN, *(prompts + responses).tolist()])
        response_len = max([1, *responses.tolist()])
        tokens = np.full((len(examples), seq_len), pad_id, dtype=np.int64)
        loss_mask = np.zeros((len(examples), response_len), dtype=np.float32)
        for row, example in enumerate(examples):
            tokens[row, : len(example.tokens)] = example.tokens
            weights = 1.0 if example.loss_mask is None else example.loss_mask
            loss_mask[row, : example.response_len] = weights
        own: dict[str, Any] = {
            "tokens": torch.from_numpy(tokens),
            "attention_mask": length_mask(prompts + responses, seq_len).long(),
            "prompt_len": prompts,
            "response_mask": length_mask(responses, response_len).long(),
            "loss_mask": torch.from_numpy(loss_mask),
            "pad_id": pad_id,
        }
        return cls(**own, **collate_fields(cls, own, fields))

    @classmethod
    def from_generation(
        cls,
        prompts: PromptBatch,
        sequences: Tensor,
        *,
        eos_id: int | Sequence[int] | None = None,
        response_mask: Tensor | None = None,
        **fields: Any,
    ) -> Self:
        """The rows that `generate` returned for `prompts`, without their left padding.

        Give either `eos_id`, to end each response with its first EOS, or `response_mask`. Tensors
        in `fields`, such as a `loss_mask`, line up with `sequences` or with its generated columns.
        """
        return cls(**right_padded_fields(cls, prompts, sequences, eos_id, response_mask, fields))

    def share(self, layout: Layout, data_rank: int, micro_batch_size: int) -> "RankBatch":
        """One data-parallel rank's rows, with about as many tokens as any other rank's.

        Filler rows give all ranks the same number of full micro-batches: a rank that ran fewer
        would leave the others waiting in a collective.
        """
        require_rank("data_rank", data_rank, layout.data)
        local = self[balance_rows(self._real_lengths().tolist(), layout.data, data_rank)]
        local = local._resized(*local._min_widths())
        return local._as(RankBatch).pad_rows(rows_per_rank(len(self), layout, micro_batch_size))


@dataclass(frozen=True, eq=False, kw_only=True)
class RLBatch(GlobalBatch):
    """Rollouts, with the fields that PPO and GRPO need. Each field is None until it is known."""

    rewards: Float[Tensor, " batch"] | None = None
    """The reward of each whole response, and 0 on filler rows."""
    token_rewards: PerResponseToken = None
    """Rewards that fall on single tokens."""
    advantages: PerResponseToken = None
    returns: PerResponseToken = None
    values: PerResponseToken = None
    """The critic's estimates."""
    old_log_probs: PerResponseToken = None
    """Under the policy before this step's updates."""
    ref_log_probs: PerResponseToken = None
    """Under the reference policy."""
    rollout_log_probs: PerResponseToken = None
    """From the inference engine, to correct for its mismatch with the trainer."""
    kl: PerResponseToken = None
    """The estimate of the divergence from the reference policy."""
    expert_indices: Integer[Tensor, "batch seq_len layers top_k"] | None = None
    """The experts that a MoE model chose in the rollout, for replaying its routing."""
    pixel_values: list[Tensor | None] | None = None
    """Each row's image patches."""
    image_grid_thw: list[Tensor | None] | None = None
    """The time, height and width of each row's images, in patches."""
    uids: list[Any] | None = None
    """Each row's id. Rollouts of one prompt may share one."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Values for the whole batch. Every share and slice gets all of them."""


@dataclass(frozen=True, eq=False)
class RankBatch(PaddedBatch):
    """A data-parallel rank's share of a step. Every rank of that model replica holds it."""

    def micro_batches(
        self, micro_batch_size: int, layout: Layout, same_width: bool = False
    ) -> list["MicroBatch"]:
        """Groups of consecutive rows, each padded to its longest and to `layout.seq_multiple`.

        With `same_width` all are as wide as the widest, for a pipeline that sizes its receive
        buffers once a step.
        """
        require_positive("micro_batch_size", micro_batch_size)
        if len(self) % micro_batch_size:
            raise InputError(
                f"A share of {len(self)} rows does not divide into micro-batches of "
                f"{micro_batch_size}. Give share() the same micro_batch_size."
            )
        whole = self._as(MicroBatch)
        starts = range(0, len(self), micro_batch_size)
        parts = [whole[start : start + micro_batch_size] for start in starts]
        return [
            part._resized(*(whole if same_width else part)._min_widths(layout.seq_multiple))
            for part in parts
        ]


@dataclass(frozen=True, eq=False)
class MicroBatch(PaddedBatch):
    """The rows of one forward pass."""

    @property
    def targets(self) -> Int64[Tensor, "batch seq_len"]:
        """The next token at each position, and `pad_id` where there is none."""
        return pad(self.tokens[:, 1:], (0, 1), value=self.pad_id)

    @property
    def position_ids(self) -> Int64[Tensor, "batch seq_len"]:
        return torch.arange(self.seq_len, device=self.tokens.device).repeat(len(self), 1)

    @property
    def loss_weights(self) -> Float32[Tensor, "batch seq_len"]:
        """`loss_mask`, moved to line up with `targets`."""
        weights = self.loss_mask.new_zeros(self.tokens.shape)
        return weights.scatter_add(1, self._predicting_positions(), self.loss_mask)

    def score(self, token_log_probs: Float[Tensor, "batch seq_len"]) -> "ScoredBatch":
        """Pick the responses out of `token_log_probs[b, i] = log p(targets[b, i])`."""
        sizes = {"batch": len(self), "seq_len": self.seq_len}
        check_log_probs("MicroBatch.score", token_log_probs, sizes)
        picked = token_log_probs.gather(1, self._predicting_positions())
        return ScoredBatch(picked.masked_fill(self.response_mask == 0, 0.0), self.loss_mask)

    def _predicting_positions(self) -> Int64[Tensor, "batch response_len"]:
        """For each response column, the position whose logits predict its token."""
        columns = torch.arange(self.response_len, device=self.tokens.device)
        return (self.prompt_len[:, None] - 1 + columns).clamp(max=self.seq_len - 1)


@dataclass(frozen=True, eq=False)
class ScoredBatch(Checked):
    """The log-probability that the model gives each response token of a micro-batch."""

    log_probs: Annotated[Float[Tensor, "batch response_len"], RESPONSE_ALIGNED]
    loss_mask: Annotated[Float32[Tensor, "batch response_len"], RESPONSE_ALIGNED]

    @property
    def loss_sum(self) -> Float[Tensor, ""]:
        """The summed loss, in float32 or wider. Divide it by the global batch's `loss_tokens`."""
        return weighted_loss(self.log_probs, self.loss_mask)


def rows_per_rank(rows: int, layout: Layout, micro_batch_size: int) -> int:
    """The rows in each share of a global batch, fillers included."""
    require_positive("micro_batch_size", micro_batch_size)
    return round_up(rows, layout.data * micro_batch_size) // layout.data


def check_log_probs(owner: str, value: Tensor, sizes: dict[str, int]) -> None:
    """Check that an argument `token_log_probs` has a float dtype, and `sizes` in their order."""
    check_argument(owner, "token_log_probs", Float[Tensor, " ".join(sizes)], value, sizes)


def weighted_loss(log_probs: Tensor, weights: Tensor) -> Tensor:
    # Masked and not just multiplied, because 0 × NaN is NaN.
    return -(log_probs.masked_fill(weights == 0, 0.0) * weights).sum()
