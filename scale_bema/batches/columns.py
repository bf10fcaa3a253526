"""How each field of a batch follows its rows. The field's annotation decides.

    Float[Tensor, "batch ..."]    a row for each example, and `seq_len` or `response_len` is padded
    list[...]                     an item for each example
    anything else                 one value for the whole batch

The methods take a field's value, which is never None except in `join`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, get_args, get_origin

import numpy as np
import torch
from jaxtyping import AbstractArray
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from scale_bema.batches import checked
from scale_bema.errors import InputError


@dataclass(frozen=True)
class Column:
    """A field with one value for the whole batch. Subclasses have a value for each row."""

    owner: str
    name: str

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}"

    def check(self, value: Any, rows: int) -> None:
        pass

    def take(self, value: Any, index: Tensor) -> Any:
        return value

    def resize(self, value: Any, widths: dict[str, int]) -> Any:
        return value

    def pad_rows(self, value: Any, added: int) -> Any:
        return value

    def join(self, values: list[Any]) -> Any:
        if all(value is None for value in values):
            return None
        if any(value is None for value in values):
            raise InputError(f"{self} is None in only some of the batches to join.")
        return self._join(values)

    def _join(self, values: list[Any]) -> Any:
        if not all(_is_equal(values[0], value) for value in values):
            raise InputError(
                f"{self} holds for a whole batch, and differs between the batches to join."
            )
        return values[0]


@dataclass(frozen=True)
class TensorColumn(Column):
    spec: checked.TensorSpec
    pad_value: float

    def take(self, value: Tensor, index: Tensor) -> Tensor:
        return value[index]

    def resize(self, value: Tensor, widths: dict[str, int]) -> Tensor:
        sizes = zip(self.spec.dims, value.shape, strict=True)
        return self._padded(value, [widths.get(dim, size) - size for dim, size in sizes])

    def pad_rows(self, value: Tensor, added: int) -> Tensor:
        return self._padded(value, [added] + [0] * (value.ndim - 1))

    def _padded(self, value: Tensor, amounts: list[int]) -> Tensor:
        """With `amounts[i]` more places at the end of dimension i. A negative amount cuts."""
        if not any(amounts):
            return value
        return pad(
            value, [n for amount in amounts[::-1] for n in (0, amount)], value=self.pad_value
        )

    def _join(self, values: list[Tensor]) -> Tensor:
        if len({(value.shape[1:], value.device) for value in values}) > 1:
            found = sorted({f"{list(value.shape[1:])} on {value.device}" for value in values})
            raise InputError(f"{self}: cannot join rows of shape {' and '.join(found)}.")
        return torch.cat(values)


@dataclass(frozen=True)
class ListColumn(Column):
    """Strings, objects, or tensors of uneven shapes. A filler row's item is None."""

    item: checked.TensorSpec | None

    def check(self, value: Any, rows: int) -> None:
        is_list = isinstance(value, list | tuple)
        if not is_list or len(value) != rows:
            raise InputError(
                f"{self}: expected a list with an item for each of batch={rows} rows, got "
                f"{len(value) if is_list else type(value).__name__}."
            )
        for item in value:
            if self.item is not None and item is not None:
                checked.check_tensor(self.owner, self.item, item, {})

    def take(self, value: Any, index: Tensor) -> Any:
        return type(value)(value[row] for row in index.tolist())

    def pad_rows(self, value: Any, added: int) -> Any:
        return type(value)([*value, *[None] * added])

    def to(self, value: Any, device: torch.device, non_blocking: bool) -> Any:
        return tree_map_only(Tensor, lambda item: item.to(device, non_blocking=non_blocking), value)

    def _join(self, values: list[Any]) -> Any:
        return type(values[0])(item for value in values for item in value)


@cache
def columns_of(cls: type) -> tuple[Column, ...]:
    hints = checked.field_hints(cls)
    return tuple(
        _column(cls.__name__, field.name, hints[field.name], field.metadata.get("pad", 0))
        for field in fields(cls)
        if field.name in hints
    )


def _column(owner: str, name: str, hint: Any, pad_value: float) -> Column:
    spec = checked.tensor_spec(owner, name, hint)
    if spec and spec.dims[:1] == ("batch",) and "batch" not in spec.dims[1:]:
        return TensorColumn(owner, name, spec, pad_value)
    inner = checked.unwrap(hint)[0]
    origin, args = get_origin(inner) or inner, get_args(inner)
    if origin in (list, Sequence) or (origin is tuple and (not args or args[-1] is ...)):
        return ListColumn(owner, name, checked.tensor_spec(owner, name, args[0]) if args else None)
    # Passed on whole, such a tensor would no longer line up with the rows of a slice.
    if spec.dims if spec else _holds_arrays(inner):
        raise InputError(
            f"{owner}.{name}: declare a tensor with batch as its first dimension and no other, as "
            'in Float[Tensor, "batch response_len"], or a list with an item for each row.'
        )
    return Column(owner, name)


def _holds_arrays(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    is_array = isinstance(origin, type) and issubclass(origin, Tensor | np.ndarray | AbstractArray)
    return is_array or any(map(_holds_arrays, get_args(hint)))


def _is_equal(one: Any, other: Any) -> bool:
    """`==` for containers that may hold tensors, arrays and NaN, and may have been pickled."""
    if one is other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    if isinstance(one, Tensor | np.ndarray) or isinstance(other, Tensor | np.ndarray):
        return _is_equal(*(x.tolist() if hasattr(x, "tolist") else x for x in (one, other)))
    return bool(one == other or (one != one and other != other))
