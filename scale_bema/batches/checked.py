"""Dataclasses that check their tensors against their jaxtyping annotations when built.

A tensor field is written `Annotated[Int64[Tensor, "batch seq_len"], "its padding and alignment"]`.
The checks and the table of shapes both read that one line. jaxtyping's own checker is not used
because it reports that a value does not match, not which dimension or what size it should have.
"""

from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Annotated, Self, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from scale_bema.errors import InputError


@dataclass(frozen=True)
class TensorSpec:
    """What the annotation of one tensor field says."""

    name: str
    dims: tuple[str, ...]
    dtypes: tuple[str, ...]
    dtype_label: str
    optional: bool
    alignment: str


@cache
def tensor_specs(cls: type) -> tuple[TensorSpec, ...]:
    """The tensor fields of a dataclass, in order."""
    hints = get_type_hints(cls, include_extras=True)
    specs = []
    for field in fields(cls):
        if get_origin(hints[field.name]) is not Annotated:
            continue
        declared, alignment = get_args(hints[field.name])
        array, *none = get_args(declared) or (declared,)
        dims, label = tuple(array.dim_str.split()), array.dtype.__name__.lower()
        specs.append(TensorSpec(field.name, dims, array.dtypes, label, bool(none), alignment))
    return tuple(specs)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        """Sizes known beforehand. Any other is set by the first field that has the dimension."""
        return {}

    def _specs(self) -> tuple[TensorSpec, ...]:
        cls: type = type(self)
        return tensor_specs(cls)

    def _tensors(self) -> dict[str, Tensor]:
        values = {spec.name: getattr(self, spec.name) for spec in self._specs()}
        return {name: value for name, value in values.items() if value is not None}


def check_tensor(owner: str, spec: TensorSpec, value: object, sizes: dict[str, int]) -> None:
    """Check `value` against `spec`, and add the sizes of dimensions first seen here to `sizes`."""
    where = f"{owner}.{spec.name}"
    if not isinstance(value, Tensor):
        raise InputError(f"{where}: expected a tensor, got {type(value).__name__}.")
    if (dtype := dtype_name(value.dtype)) not in spec.dtypes:
        raise InputError(f"{where}: expected dtype {spec.dtype_label}, got {dtype}.")
    fits = value.ndim == len(spec.dims) and all(
        sizes.get(dim, size) == size for dim, size in zip(spec.dims, value.shape, strict=True)
    )
    if not fits:
        expected = ", ".join(f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in spec.dims)
        raise InputError(f"{where}: expected shape [{expected}], got {list(value.shape)}.")
    sizes.update(zip(spec.dims, value.shape, strict=True))


def require_positive(name: str, value: int) -> None:
    if value < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")


def require_rank(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise InputError(f"{name} must be from 0 to {size - 1}, not {rank}.")
