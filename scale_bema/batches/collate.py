"""Building the tensors of a subclass's fields from lists of unpadded rows."""

from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scale_bema.batches.columns import TensorColumn, columns_of
from scale_bema.errors import InputError

MASKS = {"seq_len": "attention_mask", "response_len": "response_mask"}
"""The dimensions that are padded, and the field that says where."""


def collate_fields(cls: type, own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`given`, with lists of rows padded into tensors that fit the batch's `own` fields."""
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
    if len(rows) != len(own["tokens"]):
        raise InputError(f"{column}: expected batch={len(own['tokens'])} rows, got {len(rows)}.")
    dims = column.spec.dims[1:]
    widths = {dim: own[MASKS[dim]].shape[1] for dim in dims if dim in MASKS}
    lengths = {dim: own[MASKS[dim]].sum(1).tolist() for dim in widths}
    padded = []
    for index, row in enumerate(rows):
        tensor = _as_tensor(column, index, row)
        expected = [lengths[dim][index] if dim in lengths else dim for dim in dims]
        if tensor.ndim != len(dims) or any(
            isinstance(length, int) and length != size
            for length, size in zip(expected, tensor.shape, strict=True)
        ):
            shape = ", ".join(
                f"{dim}={lengths[dim][index]}" if dim in widths else dim for dim in dims
            )
            raise InputError(
                f"{column}: expected shape [{shape}] in row {index}, got {list(tensor.shape)}."
            )
        padded.append(column.resize(tensor[None], widths))
    if not padded:
        sizes = [int(dim) if dim.isdecimal() else widths.get(dim, 0) for dim in dims]
        return torch.empty(0, *sizes, dtype=_dtype_for(column, torch.bool))
    return column.join(padded)


def _as_tensor(column: TensorColumn, index: int, row: Any) -> Tensor:
    """Numbers take the field's dtype. A tensor keeps its own, and is checked with the batch."""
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
    """The usual dtype among those that the field allows."""
    allowed = column.spec.dtypes or ("float32", "int64")
    usual = ("float32", "int64") if found.is_floating_point else ("int64", "float32")
    return next(
        getattr(torch, name)
        for name in (*usual, *allowed)
        if name in allowed and hasattr(torch, name)
    )
