"""Dataclasses that check their tensors against their jaxtyping annotations when built.

A tensor field is written `Annotated[Int64[Tensor, "batch seq_len"], "its padding and alignment"]`.
The note is optional. The checks and the table of shapes both read that one line. jaxtyping's own
checker is not used because it reports that a value does not match, not which dimension or what
size it should have.
"""

from dataclasses import dataclass, fields, replace
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin, get_type_hints

import torch
from jaxtyping import AbstractArray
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
    specs = (tensor_spec(cls.__name__, name, hint) for name, hint in field_hints(cls).items())
    return tuple(spec for spec in specs if spec is not None)


def field_hints(cls: type) -> dict[str, Any]:
    """The annotation of each field that a dataclass's constructor takes."""
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in fields(cls) if field.init}


def tensor_spec(owner: str, name: str, hint: Any) -> TensorSpec | None:
    """What `hint` says, or None if it is not a jaxtyping annotation."""
    array, optional, note = unwrap(hint)
    if not (isinstance(array, type) and issubclass(array, AbstractArray)):
        return None
    dims = tuple(array.dim_str.split())
    if odd := [dim for dim in dims if not (dim.isidentifier() or dim.isdecimal())]:
        raise InputError(
            f"{owner}.{name}: a dimension must be a name, a number or _, not {odd[0]!r}."
        )
    dtypes = tuple(map(str, array.dtypes)) if isinstance(array.dtypes, tuple) else ()  # Shaped
    return TensorSpec(name, dims, dtypes, array.dtype.__name__.lower(), optional, note)


def unwrap(hint: Any) -> tuple[Any, bool, str]:
    """The type inside `Annotated` and `| None`, whether None is allowed, and the note."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return *unwrap(args[0])[:2], str(args[1])
    if origin in (Union, UnionType) and len(args) == 2 and NoneType in args:
        inner, _, note = unwrap(args[args[0] is NoneType])
        return inner, True, note
    return hint, False, ""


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
    if (dtype := dtype_name(value.dtype)) not in (spec.dtypes or [dtype]):
        raise InputError(f"{where}: expected dtype {spec.dtype_label}, got {dtype}.")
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


def require_positive(name: str, value: int) -> None:
    if value < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")


def require_pad_id(pad_id: int | None) -> None:
    if pad_id is None or pad_id < 0:
        raise InputError(f"pad_id must be a token id, not {pad_id}. The EOS id will do.")


def require_rank(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise InputError(f"{name} must be from 0 to {size - 1}, not {rank}.")
