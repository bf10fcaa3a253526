"""The fields and row operations that the global batch, a share and a micro-batch have in common."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Annotated, Any, Self, TypeVar

import torch
from jaxtyping import Bool, Float32, Int64, Integer
from torch import Tensor

from scale_bema.batches.fields import Checked, Column, ListColumn, columns_of, require_positive
from scale_bema.errors import InputError

FILLER_LEN = 2
"""A filler row's length. Attention over 0 tokens is NaN, and a next-token loss over 1 is empty."""

BatchT = TypeVar("BatchT", bound="PaddedBatch")
RESPONSE_ALIGNED = "right-padded; column j is token prompt_len + j"


@dataclass(frozen=True, eq=False)
class PaddedBatch(Checked):
    """Examples padded on the right only, so that a causal model needs no attention mask.

    A row with no response is a filler: it evens out row counts and adds nothing to the loss.
    A subclass may add fields, which every operation carries along: see `fields`.
    """

    tokens: Annotated[Int64[Tensor, "batch seq_len"], "right-padded; prompt, then response"]
    attention_mask: Annotated[Integer[Tensor, "batch seq_len"], "right-padded; 1 on each token"]
    prompt_len: Annotated[Int64[Tensor, " batch"], "at least 1"]
    response_mask: Annotated[Integer[Tensor, "batch response_len"], RESPONSE_ALIGNED]
    loss_mask: Annotated[Float32[Tensor, "batch response_len"], RESPONSE_ALIGNED]
    pad_id: int = 0

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            if name not in PaddedBatch.__dataclass_fields__ and hasattr(PaddedBatch, name):
                raise InputError(
                    f"{cls.__name__}.{name}: every batch uses this name. Choose another."
                )

    def __post_init__(self) -> None:
        super().__post_init__()
        for column, value in self._columns():
            column.check(value, len(self))
        # Reading values would stall an accelerator, and batches are built on the CPU.
        if self.tokens.device.type == "cpu":
            self._check_alignment()

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __getitem__(self, rows: int | slice | list[int] | Tensor) -> Self:
        """Some of the rows, at the same widths. One index gives a batch of one row."""
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        index = torch.arange(len(self))[rows].reshape(-1)
        return replace(self, **{c.name: c.take(value, index) for c, value in self._columns()})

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

    @property
    def is_filler(self) -> Bool[Tensor, " batch"]:
        """The rows to leave out of a statistic over examples."""
        return ~self.response_mask.bool().any(1)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        moved = super().to(device, non_blocking)
        lists = {
            column.name: column.to(value, moved.tokens.device, non_blocking)
            for column, value in self._columns()
            if isinstance(column, ListColumn)
        }
        return replace(moved, **lists) if lists else moved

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
        kinds = {_class_at_level(type(batch), cls) for batch in batches}
        if len(kinds) > 1:
            names = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise InputError(f"Batches with different fields cannot be joined: {names}.")
        kind = kinds.pop()
        seq_len = max(batch.seq_len for batch in batches)
        response_len = max(batch.response_len for batch in batches)
        parts = [batch._resized_values(seq_len, response_len) for batch in batches]
        # A field that none of the batches has keeps its default.
        return kind(
            **{
                column.name: column.join([part.get(column.name) for part in parts])
                for column in columns_of(kind)
                if any(hasattr(batch, column.name) for batch in batches)
            }
        )

    def pad_rows(self, rows: int) -> Self:
        """This batch with filler rows at its end, `rows` rows in all."""
        if rows < len(self):
            raise InputError(f"A batch of {len(self)} rows cannot be padded to {rows}.")
        if rows == len(self):
            return self
        wide = self._resized(max(self.seq_len, FILLER_LEN), self.response_len)
        added = rows - len(self)
        values = {c.name: c.pad_rows(value, added) for c, value in wide._columns()}
        values["tokens"][-added:] = self.pad_id
        values["attention_mask"][-added:, :FILLER_LEN] = 1
        values["prompt_len"][-added:] = FILLER_LEN
        return replace(wide, **values)

    def pad_width(self, seq_len: int) -> Self:
        """This batch with padding at the end of each row, `seq_len` positions in all."""
        if seq_len < self.seq_len:
            raise InputError(f"Rows of {self.seq_len} positions cannot be padded to {seq_len}.")
        return self._resized(seq_len, self.response_len)

    def _columns(self) -> list[tuple[Column, Any]]:
        """Each field that is not None, and its value."""
        kind: type = type(self)
        pairs = ((column, getattr(self, column.name)) for column in columns_of(kind))
        return [(column, value) for column, value in pairs if value is not None]

    def _real_lengths(self) -> Tensor:
        return self.attention_mask.sum(1) * ~self.is_filler

    def _as(self, level: type[BatchT]) -> BatchT:
        """This batch converted to the class `level`, such as `MicroBatch`, with all its fields."""
        kind: type = type(self)
        values = {column.name: getattr(self, column.name) for column in columns_of(kind)}
        return _class_at_level(kind, level)(**values)

    def _min_widths(self, seq_multiple: int = 1) -> tuple[int, int]:
        """The least `seq_len` and `response_len` that hold every row."""
        longest = max([FILLER_LEN, *self.attention_mask.sum(1).tolist()])
        return round_up(longest, seq_multiple), max([1, *self.response_mask.sum(1).tolist()])

    def _resized(self, seq_len: int, response_len: int) -> Self:
        return replace(self, **self._resized_values(seq_len, response_len))

    def _resized_values(self, seq_len: int, response_len: int) -> dict[str, Any]:
        """The fields with padding added or removed."""
        widths = {"seq_len": seq_len, "response_len": response_len}
        values = {column.name: column.resize(value, widths) for column, value in self._columns()}
        if seq_len > self.seq_len:
            values["tokens"][:, self.seq_len :] = self.pad_id
        return values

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


def length_mask(lengths: Tensor, width: int) -> Tensor:
    """A mask that is true in the first `lengths[i]` columns of row i."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _is_right_padded(mask: Tensor) -> Tensor:
    return (mask == length_mask(mask.sum(1), mask.shape[1])).all(1)


def _class_at_level(cls: type, level: type) -> Any:
    """A subclass of `level`, such as `MicroBatch`, that has all the fields of `cls`.

    A user declares one subclass of `GlobalBatch`. The classes of its shares and micro-batches are
    derived from it here, so that its fields, methods and checks hold at every level.
    """
    return _derive(vars(cls).get("_declared", cls), level)


@cache
def _derive(declared: Any, level: type) -> type:
    further = _field_names(declared) - _field_names(level)
    if not further:
        return level
    if issubclass(declared, level):
        return declared
    if _field_names(level) - _field_names(declared):
        raise InputError(f"A {level.__name__} cannot hold {declared.__name__}.{min(further)}.")
    if taken := [name for name in sorted(further) if hasattr(level, name)]:
        raise InputError(
            f"{declared.__name__}.{taken[0]}: a {level.__name__} uses this name. Choose another."
        )

    def __reduce__(self: object) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and the receiver may not have derived this one yet.
        values = {field.name: getattr(self, field.name) for field in fields(declared) if field.init}
        return _rebuild, (declared, level, values)

    members = {"_declared": declared, "__reduce__": __reduce__, "__module__": declared.__module__}
    name = declared.__name__.removesuffix("Batch").removesuffix("Global") + level.__name__
    return type(name, (declared, level), members)


def _rebuild(declared: type, level: type, values: dict[str, Any]) -> object:
    return _derive(declared, level)(**values)


def _field_names(cls: type) -> set[str]:
    return {field.name for field in fields(cls)}
