"""What the annotation of a batch's field means: how the field is checked, sliced and padded.

    Float[Tensor, "batch ..."]    a row for each example; `seq_len` and `response_len` are padded
    list[...]                     an item for each example
    anything else                 one value for the whole batch

A tensor's annotation may carry a note for the table of shapes, as in
`Annotated[Int64[Tensor, "batch seq_len"], "right-padded"]`. jaxtyping's own checker is not used,
because it does not say which dimension is wrong or what size it should have.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch
from jaxtyping import AbstractArray
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from scale_bema.errors import InputError

MASKS = {"seq_len": "attention_mask", "response_len": "response_mask"}
"""The dimensions that are padded, each with the field that holds its padding mask."""


@dataclass(frozen=True)
class TensorSpec:
    """What the annotation of one tensor field says."""

    name: str
    dims: tuple[str, ...]
    dtypes: tuple[str, ...]
    dtype_label: str
    optional: bool
    alignment: str


@dataclass(frozen=True, eq=False)
class Checked:
    """A frozen dataclass whose tensors have the dtypes and named sizes that it declares."""

    def __post_init__(self) -> None:
        sizes = self._required_sizes()
        for spec in self._specs():
            value = getattr(self, spec.name)
            if value is not None or not spec.optional:
                check_tensor(type(self).__name__, spec, value, sizes)
        devices = {name: str(tensor.device) for name, tensor in self._tensors().items()}
        if len(set(devices.values())) > 1:
            raise InputError(f"{type(self).__name__}: expected one device, got {devices}.")

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The same tensors on another device. No dtype changes."""
        if isinstance(device, torch.dtype):
            raise InputError(f"A batch moves to a device and is never cast, but got {device}.")
        target = torch.device(device)
        tensors = self._tensors().items()
        return replace(self, **{k: t.to(target, non_blocking=non_blocking) for k, t in tensors})

    def _required_sizes(self) -> dict[str, int]:
        """Dimensions of known size. Any other takes its size from the first field that has it."""
        return {}

    def _specs(self) -> tuple[TensorSpec, ...]:
        cls: type = type(self)
        return tensor_specs(cls)

    def _tensors(self) -> dict[str, Tensor]:
        values = {spec.name: getattr(self, spec.name) for spec in self._specs()}
        return {name: value for name, value in values.items() if value is not None}


@cache
def tensor_specs(cls: type) -> tuple[TensorSpec, ...]:
    """The tensor fields of a dataclass, in order."""
    hints = get_type_hints(cls, include_extras=True)
    specs = (_tensor_spec(cls.__name__, f.name, hints[f.name]) for f in fields(cls) if f.init)
    return tuple(filter(None, specs))


def _tensor_spec(owner: str, name: str, hint: Any) -> TensorSpec | None:
    """What `hint` says, or None if it is not a jaxtyping annotation."""
    array, optional, note = _unwrap(hint)
    if not (isinstance(array, type) and issubclass(array, AbstractArray)):
        return None
    dims = tuple(array.dim_str.split())
    if odd := [dim for dim in dims if not (dim.isidentifier() or dim.isdecimal())]:
        raise InputError(
            f"{owner}.{name}: a dimension must be a name, a number or _, not {odd[0]!r}."
        )
    # `Shaped` allows any dtype, and has no tuple of them.
    dtypes = tuple(map(str, array.dtypes)) if isinstance(array.dtypes, tuple) else ()
    return TensorSpec(name, dims, dtypes, array.dtype.__name__.lower(), optional, note)


def _unwrap(hint: Any) -> tuple[Any, bool, str]:
    """The type inside `Annotated` and `| None`, whether None is allowed, and the note."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return *_unwrap(args[0])[:2], str(args[1])
    if origin in (Union, UnionType) and len(args) == 2 and NoneType in args:
        inner, _, note = _unwrap(args[1] if args[0] is NoneType else args[0])
        return inner, True, note
    return hint, False, ""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_tensor(owner: str, spec: TensorSpec, value: object, sizes: dict[str, int]) -> None:
    """Check `value` against `spec`, and add the sizes of dimensions first seen here to `sizes`."""
    where = f"{owner}.{spec.name}"
    if not isinstance(value, Tensor):
        raise InputError(f"{where}: expected a tensor, got {type(value).__name__}.")
    if (dtype := dtype_name(value.dtype)) not in (spec.dtypes or [dtype]):
        raise InputError(f"{where}: expected dtype {spec.dtype_label}, got {dtype}.")
    # A dimension is a wildcard, a fixed size, or a name that must have one size throughout.
    found = dict(sizes)
    fits = value.ndim == len(spec.dims) and all(
        dim.startswith("_")
        or size == (int(dim) if dim.isdecimal() else found.setdefault(dim, size))
        for dim, size in zip(spec.dims, value.shape, strict=True)
    )
    if not fits:
        expected = ", ".join(f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in spec.dims)
        raise InputError(f"{where}: expected shape [{expected}], got {list(value.shape)}.")
    sizes.update(found)


def check_argument(owner: str, name: str, hint: Any, value: object, sizes: dict[str, int]) -> None:
    """Like `check_tensor`, for the argument `name` of the function `owner`."""
    spec = _tensor_spec(owner, name, hint)
    assert spec is not None
    check_tensor(owner, spec, value, sizes)


def require_positive(name: str, value: int) -> None:
    if value < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")


def require_pad_id(pad_id: int | None) -> None:
    if pad_id is None or pad_id < 0:
        raise InputError(f"pad_id must be a token id, not {pad_id}. The EOS id will do.")


def require_rank(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise InputError(f"{name} must be from 0 to {size - 1}, not {rank}.")


@dataclass(frozen=True)
class Column:
    """The row operations on a field that has one value for the whole batch.

    The two subclasses are for fields with a value for each row. The methods take the field's value,
    which is never None except in `join`.
    """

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
    """A tensor whose first dimension is `batch`."""

    spec: TensorSpec
    pad_value: float

    def take(self, value: Tensor, index: Tensor) -> Tensor:
        return value[index]

    def resize(self, value: Tensor, widths: dict[str, int]) -> Tensor:
        sizes = zip(self.spec.dims, value.shape, strict=True)
        return self._padded(value, [widths.get(dim, size) - size for dim, size in sizes])

    def pad_rows(self, value: Tensor, added: int) -> Tensor:
        return self._padded(value, [added] + [0] * (value.ndim - 1))

    def _padded(self, value: Tensor, amounts: list[int]) -> Tensor:
        """Pad the end of dimension i by `amounts[i]`. A negative amount cuts it."""
        if not any(amounts):
            return value
        last_dimension_first = [n for amount in amounts[::-1] for n in (0, amount)]
        return pad(value, last_dimension_first, value=self.pad_value)

    def _join(self, values: list[Tensor]) -> Tensor:
        if len({(value.shape[1:], value.device) for value in values}) > 1:
            found = sorted({f"{list(value.shape[1:])} on {value.device}" for value in values})
            raise InputError(f"{self}: cannot join rows of shape {' and '.join(found)}.")
        return torch.cat(values)


@dataclass(frozen=True)
class ListColumn(Column):
    """Strings, objects, or tensors of uneven shapes. A filler row's item is None."""

    item: TensorSpec | None

    def check(self, value: Any, rows: int) -> None:
        is_list = isinstance(value, list | tuple)
        if not is_list or len(value) != rows:
            raise InputError(
                f"{self}: expected a list with an item for each of batch={rows} rows, got "
                f"{len(value) if is_list else type(value).__name__}."
            )
        for item in value:
            if self.item is not None and item is not None:
                check_tensor(self.owner, self.item, item, {})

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
    """A column for each field that the constructor of a batch class takes."""
    hints = get_type_hints(cls, include_extras=True)
    return tuple(
        _column(cls.__name__, field.name, hints[field.name], field.metadata.get("pad", 0))
        for field in fields(cls)
        if field.init
    )


def _column(owner: str, name: str, hint: Any, pad_value: float) -> Column:
    spec = _tensor_spec(owner, name, hint)
    if spec and spec.dims[:1] == ("batch",) and "batch" not in spec.dims[1:]:
        return TensorColumn(owner, name, spec, pad_value)
    inner = _unwrap(hint)[0]
    origin, args = get_origin(inner) or inner, get_args(inner)
    if origin in (list, Sequence) or (origin is tuple and (not args or args[-1] is ...)):
        return ListColumn(owner, name, _tensor_spec(owner, name, args[0]) if args else None)
    # Any other array would be passed on whole, and no longer line up with the rows of a slice.
    is_array = bool(spec.dims) if spec else _holds_arrays(inner)
    if is_array:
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


def collate_fields(cls: type, own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A subclass's `given` fields, with lists of rows padded to fit the base fields in `own`."""
    columns = {column.name: column for column in columns_of(cls) if column.name not in own}
    values = dict(given)
    for name, value in given.items():
        if name not in columns:
            near = get_close_matches(name, columns, n=1)
            hint = f"Did you mean {near[0]}?" if near else "Declare it in a @dataclass subclass."
            raise InputError(f"{cls.__name__} takes no further field {name!r}. {hint}")
        column = columns[name]
        if isinstance(column, TensorColumn) and isinstance(value, list | tuple | np.ndarray):
            values[name] = _stack(column, list(value), own).to(own["tokens"].device)
    return values


def _stack(column: TensorColumn, rows: list[Any], own: dict[str, Any]) -> Tensor:
    """One padded tensor from unpadded rows, each of which must be as long as its example."""
    if len(rows) != len(own["tokens"]):
        raise InputError(f"{column}: expected batch={len(own['tokens'])} rows, got {len(rows)}.")
    dims = column.spec.dims[1:]
    widths = {dim: own[MASKS[dim]].shape[1] for dim in dims if dim in MASKS}
    lengths = {dim: own[MASKS[dim]].sum(1).tolist() for dim in widths}
    padded = []
    for index, row in enumerate(rows):
        tensor = _as_tensor(column, index, row)
        expected = {axis: lengths[dim][index] for axis, dim in enumerate(dims) if dim in lengths}
        if tensor.ndim != len(dims) or any(tensor.shape[a] != n for a, n in expected.items()):
            shape = ", ".join(f"{d}={lengths[d][index]}" if d in lengths else d for d in dims)
            raise InputError(
                f"{column}: expected shape [{shape}] in row {index}, got {list(tensor.shape)}."
            )
        padded.append(column.resize(tensor[None], widths))
    if not padded:
        sizes = [int(dim) if dim.isdecimal() else widths.get(dim, 0) for dim in dims]
        return torch.empty(0, *sizes, dtype=_dtype_for(column, torch.bool))
    return column.join(padded)


def _as_tensor(column: TensorColumn, index: int, row: Any) -> Tensor:
    """Plain numbers get the field's dtype. A tensor keeps its own, which is checked later."""
    if isinstance(row, Tensor):
        return row
    try:
        exact = torch.from_numpy(np.array(row))
    except (TypeError, ValueError) as error:
        raise InputError(f"{column}: row {index} is not an array of numbers: {error}") from None
    tensor = exact.to(_dtype_for(column, exact.dtype))
    if not tensor.is_floating_point() and not torch.equal(tensor.to(exact.dtype), exact):
        label = column.spec.dtype_label
        raise InputError(f"{column}: row {index} has a value that dtype {label} cannot hold.")
    return tensor


def _dtype_for(column: TensorColumn, found: torch.dtype) -> torch.dtype:
    """float32 or int64, to suit `found`, if the field allows it. Otherwise one that it allows."""
    allowed = column.spec.dtypes or ("float32", "int64")
    usual = ("float32", "int64") if found.is_floating_point else ("int64", "float32")
    return next(
        getattr(torch, name)
        for name in (*usual, *allowed)
        if name in allowed and hasattr(torch, name)
    )
