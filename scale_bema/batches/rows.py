"""The fields and row operations that the global batch, a share and a micro-batch have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self, TypeVar

import torch
from jaxtyping import Float32, Int64, Integer
from torch import Tensor
from torch.nn.functional import pad

from scale_bema.batches.checked import Checked, require_positive
from scale_bema.errors import InputError

# Attention over no token is NaN, and a shifted loss over one token is empty.
FILLER_LEN = 2

BatchT = TypeVar("BatchT", bound="PaddedBatch")
RESPONSE_ALIGNED = "right-padded; column j is token prompt_len + j"


@dataclass(frozen=True, eq=False)
class PaddedBatch(Checked):
    """Examples padded on the right only, so that a causal model needs no attention mask.

    A row with no response is a filler: it evens out row counts and adds nothing to the loss.
    """

    tokens: Annotated[Int64[Tensor, "batch seq_len"], "right-padded; prompt, then response"]
    attention_mask: Annotated[Integer[Tensor, "batch seq_len"], "right-padded; 1 on each token"]
    prompt_len: Annotated[Int64[Tensor, " batch"], "at least 1"]
    response_mask: Annotated[Integer[Tensor, "batch response_len"], RESPONSE_ALIGNED]
    loss_mask: Annotated[Float32[Tensor, "batch response_len"], RESPONSE_ALIGNED]
    pad_id: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        # Reading values would stall an accelerator, and batches are built on the CPU.
        if self.tokens.device.type == "cpu":
            self._check_alignment()

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __getitem__(self, rows: int | slice | list[int] | Tensor) -> Self:
        """Some of the rows, at the same widths. One index gives a batch of one row."""
        index = torch.arange(len(self))[rows].reshape(-1)
        return type(self)(**{k: t[index] for k, t in self._tensors().items()}, pad_id=self.pad_id)

    @property
    def seq_len(self) -> int:
        return self.tokens.shape[1]

    @property
    def response_len(self) -> int:
        return self.response_mask.shape[1]

    @property
    def loss_tokens(self) -> float:
        """The sum of `loss_mask`: what a summed loss is divided by."""
        return self.loss_mask.cpu().sum(dtype=torch.float64).item()

    @property
    def real_tokens(self) -> int:
        """Prompt and response tokens, without padding or filler rows."""
        return int(self._real_lengths().sum())

    def chunk(self, chunks: int) -> list[Self]:
        """Exactly `chunks` batches of consecutive rows, whose sizes differ by at most one."""
        require_positive("chunks", chunks)
        return [self[rows] for rows in torch.arange(len(self)).tensor_split(chunks)]

    @classmethod
    def concatenate(cls, batches: Sequence["PaddedBatch"]) -> Self:
        """The rows of all `batches`, padded to the widest."""
        if not batches:
            raise InputError("There are no batches to concatenate.")
        pad_ids = sorted({batch.pad_id for batch in batches})
        if len(pad_ids) > 1:
            raise InputError(f"Batches with different pad ids cannot be joined: {pad_ids}.")
        seq_len = max(batch.seq_len for batch in batches)
        response_len = max(batch.response_len for batch in batches)
        parts = [batch._resized(seq_len, response_len)._tensors() for batch in batches]
        joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return cls(**joined, pad_id=pad_ids[0])

    def pad_rows(self, rows: int) -> Self:
        """This batch with filler rows at its end, `rows` rows in all."""
        if rows < len(self):
            raise InputError(f"A batch of {len(self)} rows cannot be padded to {rows}.")
        if rows == len(self):
            return self
        wide = self._resized(max(self.seq_len, FILLER_LEN), self.response_len)
        filler = {
            name: tensor.new_zeros(rows - len(self), *tensor.shape[1:])
            for name, tensor in wide._tensors().items()
        }
        filler["tokens"][:] = self.pad_id
        filler["attention_mask"][:, :FILLER_LEN] = 1
        filler["prompt_len"][:] = FILLER_LEN
        return self.concatenate([wide, type(self)(**filler, pad_id=self.pad_id)])

    def _real_lengths(self) -> Tensor:
        return self.attention_mask.sum(1) * self.response_mask.bool().any(1)

    def _as(self, cls: type[BatchT]) -> BatchT:
        return cls(**self._tensors(), pad_id=self.pad_id)

    def _min_widths(self, seq_multiple: int = 1) -> tuple[int, int]:
        """The least `seq_len` and `response_len` that hold every row."""
        longest = max([FILLER_LEN, *self.attention_mask.sum(1).tolist()])
        return round_up(longest, seq_multiple), max([1, *self.response_mask.sum(1).tolist()])

    def _resized(self, seq_len: int, response_len: int) -> Self:
        """Add or remove padding. `pad` cuts when its amount is negative."""
        seq, response = (0, seq_len - self.seq_len), (0, response_len - self.response_len)
        return replace(
            self,
            tokens=pad(self.tokens, seq, value=self.pad_id),
            attention_mask=pad(self.attention_mask, seq),
            response_mask=pad(self.response_mask, response),
            loss_mask=pad(self.loss_mask, response),
        )

    def _check_alignment(self) -> None:
        attended, response, loss = self.attention_mask, self.response_mask, self.loss_mask
        ends_with_row = self.prompt_len + response.sum(1) == attended.sum(1)
        valid_weights = torch.where(response.bool(), loss.isfinite(), loss == 0).all(1)
        for name, expected, holds in (
            ("prompt_len", "at least 1", self.prompt_len >= 1),
            ("attention_mask", "ones, then zeros", _is_right_padded(attended)),
            ("response_mask", "ones, then zeros", _is_right_padded(response)),
            ("response_mask", "a 1 for each attended token after the prompt", ends_with_row),
            ("loss_mask", "finite weights, and 0 where response_mask is 0", valid_weights),
        ):
            if not holds.all():
                row = int((~holds).nonzero()[0])
                raise InputError(
                    f"{type(self).__name__}.{name}: expected {expected}, but row {row} is "
                    f"{getattr(self, name)[row]}."
                )


def _is_right_padded(mask: Tensor) -> Tensor:
    return (mask == (torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True))).all(1)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
