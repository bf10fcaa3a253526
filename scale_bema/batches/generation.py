"""Converting to and from `generate`'s layout, where every response starts in the same column.

training      p p p r r .        generation    p p p r r
              p r . . . .                      . . p r .
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from jaxtyping import Int64, Integer, Shaped
from torch import Tensor

from scale_bema.batches.fields import (
    MASKS,
    Checked,
    TensorColumn,
    check_argument,
    check_tensor,
    collate_fields,
    columns_of,
    require_pad_id,
)
from scale_bema.batches.rows import FILLER_LEN, PaddedBatch, length_mask
from scale_bema.errors import InputError


@dataclass(frozen=True, eq=False)
class PromptBatch(Checked):
    """Prompts padded on the left, under the names that `generate` takes."""

    input_ids: Annotated[Int64[Tensor, "batch prompt_width"], "left-padded"]
    attention_mask: Annotated[Integer[Tensor, "batch prompt_width"], "left-padded; 1 on each token"]
    pad_id: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_pad_id(self.pad_id)
        if self.input_ids.device.type == "cpu":
            lengths = self.attention_mask.sum(1)
            expected = length_mask(lengths, self.input_ids.shape[1]).flip(1)
            if (wrong := (self.attention_mask != expected).any(1) | (lengths == 0)).any():
                row = int(wrong.nonzero()[0])
                raise InputError(
                    f"PromptBatch.attention_mask: expected zeros, then at least one 1, but row "
                    f'{row} is {self.attention_mask[row]}. Tokenise with padding_side="left".'
                )

    def __len__(self) -> int:
        return self.input_ids.shape[0]

    @classmethod
    def collate(cls, prompts: Sequence[Sequence[int]], pad_id: int) -> Self:
        """Pad `prompts` to the longest of them."""
        require_pad_id(pad_id)
        lengths = [len(prompt) for prompt in prompts]
        if 0 in lengths:
            raise InputError(f"Prompt {lengths.index(0)} has no tokens. It needs at least a BOS.")
        mask = length_mask(torch.tensor(lengths), max([1, *lengths])).flip(1)
        input_ids = torch.full(mask.shape, pad_id)
        tokens = [int(token) for prompt in prompts for token in prompt]
        input_ids[mask] = torch.tensor(tokens, dtype=torch.int64)
        return cls(input_ids, mask.long(), pad_id)

    @classmethod
    def of(cls, batch: PaddedBatch) -> Self:
        """The prompts of `batch`, to generate new responses for."""
        whole = GeneratedBatch.of(batch)
        width = whole.prompt_width
        return cls(whole.sequences[:, :width], whole.attention_mask[:, :width], batch.pad_id)


@dataclass(frozen=True, eq=False)
class GeneratedBatch(Checked):
    """Left-padded prompts followed by right-padded responses, as `generate` returns them."""

    sequences: Annotated[Int64[Tensor, "batch width"], "responses start at prompt_width"]
    attention_mask: Annotated[Integer[Tensor, "batch width"], "1 on each token"]
    prompt_width: int

    @classmethod
    def of(cls, batch: PaddedBatch) -> Self:
        """The response-aligned fields of `batch` line up with `sequences[:, prompt_width:]`."""
        width = max([1, *batch.prompt_len.tolist()])
        prompt_mask = length_mask(batch.prompt_len, width).flip(1)
        mask = torch.cat([prompt_mask, batch.response_mask.bool()], dim=1)
        sequences = batch.tokens.new_full(mask.shape, batch.pad_id)
        sequences[mask] = batch.tokens[batch.attention_mask.bool()]
        return cls(sequences, mask.long(), width)

    @property
    def position_ids(self) -> Int64[Tensor, "batch width"]:
        """Counted from each row's first token. A forward pass in this layout needs them."""
        return (self.attention_mask.cumsum(1) - 1).clamp(min=0)


def right_padded_fields(
    cls: type,
    prompts: PromptBatch,
    sequences: Tensor,
    eos_id: int | Sequence[int] | None,
    response_mask: Tensor | None,
    given: dict[str, Any],
) -> dict[str, Any]:
    """The fields for `cls.from_generation`: each row is moved left, over its padding."""
    prompt_mask = _prompt_masks(prompts, sequences)
    responses = sequences[:, prompt_mask.shape[1] :]
    if (eos_id is None) == (response_mask is None):
        raise InputError("Give either eos_id or response_mask, to say where each response ends.")
    if response_mask is None:
        response_mask = _until_eos(responses, eos_id, prompts.pad_id)
    given = {"loss_mask": response_mask} | given
    sizes = {"batch": len(sequences), "response_len": responses.shape[1]}
    for name, mask in (("response_mask", response_mask), ("loss_mask", given["loss_mask"])):
        check_argument("from_generation", name, Shaped[Tensor, "batch response_len"], mask, sizes)
    attended = torch.cat([prompt_mask, response_mask.bool()], dim=1)
    lengths = attended.sum(1)
    kept = length_mask(lengths, max([FILLER_LEN, *lengths.tolist()]))
    # For each padded dimension: where its values are now, and where they go.
    moves = {"seq_len": (attended, kept), "response_len": (response_mask.bool(),) * 2}
    own = {
        "tokens": _move(sequences, attended, kept, prompts.pad_id),
        "attention_mask": kept.long(),
        "prompt_len": prompt_mask.sum(1),
        "response_mask": response_mask.long(),
        "loss_mask": _move(given.pop("loss_mask").float(), *moves["response_len"], 0),
        "pad_id": prompts.pad_id,
    }
    # A field given as a list of rows is padded by `collate_fields`. One given as a tensor is in the
    # layout of generation, and moves as the tokens did.
    values = collate_fields(cls, own, given)
    sizes["seq_len"] = sequences.shape[1]
    for column in columns_of(cls):
        if isinstance(column, TensorColumn) and isinstance(given.get(column.name), Tensor):
            value = given[column.name].to(sequences.device)
            check_tensor(column.owner, column.spec, value, sizes)
            for axis, dim in enumerate(column.spec.dims):
                if dim in MASKS:
                    value = _move(value.movedim(axis, 1), *moves[dim], column.pad_value)
                    value = value.movedim(1, axis)
            values[column.name] = value
    return own | values


def _prompt_masks(prompts: PromptBatch, sequences: Tensor) -> Tensor:
    """The mask of each sequence's prompt. `num_return_sequences` repeats prompts consecutively."""
    check_argument("from_generation", "sequences", Int64[Tensor, "batch width"], sequences, {})
    rows, width = prompts.input_ids.shape
    repeats = max(1, len(sequences) // max(1, rows))
    if len(sequences) != rows * repeats or sequences.shape[1] <= width:
        raise InputError(
            f"from_generation.sequences: expected the {rows} prompts of width {width}, each "
            f"equally often and followed by a response, got shape {list(sequences.shape)}."
        )
    prompts = prompts.to(sequences.device)
    mask = prompts.attention_mask.bool().repeat_interleave(repeats, 0)
    differs = (sequences[:, :width] != prompts.input_ids.repeat_interleave(repeats, 0)) & mask
    if differs.any():
        row = int(differs.nonzero()[0, 0])
        raise InputError(f"from_generation.sequences: row {row} does not start with its prompt.")
    return mask


def _until_eos(responses: Tensor, eos_id: Any, pad_id: int) -> Tensor:
    """The mask of each response. It includes the first EOS, even if EOS is the pad id."""
    is_eos = torch.isin(responses, torch.as_tensor(eos_id, device=responses.device))
    no_eos_before = is_eos.cumsum(1) == is_eos.long()
    # A row that a stopping criterion ended has no EOS, and goes straight into padding.
    token_follows = ((responses != pad_id) | is_eos).flip(1).cumsum(1).flip(1) > 0
    token_follows[:, 0] = True
    return no_eos_before & token_follows


def _move(value: Tensor, source: Tensor, target: Tensor, pad_value: float) -> Tensor:
    """Move each row's values from the places where `source` is true to those where `target` is."""
    moved = value.new_full((*target.shape, *value.shape[2:]), pad_value)
    moved[target] = value[source]
    return moved
