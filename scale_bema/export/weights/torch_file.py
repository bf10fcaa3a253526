"""`torch.load` that leaves the tensors' values in the file, to be read a part at a time.

With `mmap=True`, every page that was read would stay resident, in every checkpoint.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.utils import _create_file_view

from scale_bema.checkpoint import tensor_file
from scale_bema.errors import UnsupportedError
from scale_bema.export.tensors import Tensors, lazy
from scale_bema.export.weights.base import reading
from scale_bema.sharding.shard import Region, TensorSpec


class _Run(NamedTuple):
    """Elements that follow one another in a file."""

    path: Path
    position: int
    numel: int


@dataclass(frozen=True)
class DiskTensor:
    """A tensor whose storage is runs of elements in files.

    It has just the tensor methods that DeepSpeed's reader uses to cut and join flat partitions.
    """

    runs: Sequence[_Run]
    dtype: torch.dtype
    shape: torch.Size
    strides: Sequence[int] = (1,)

    def read(self, region: Region) -> torch.Tensor:
        size = [part.stop - part.start for part in region]
        if 0 in size:
            return torch.empty(size, dtype=self.dtype)
        first = sum(part.start * step for part, step in zip(region, self.strides, strict=True))
        span = 1 + sum((n - 1) * step for n, step in zip(size, self.strides, strict=True))
        parts = [
            tensor_file.read(path, position, TensorSpec((n,), self.dtype), (slice(0, n),))
            for path, position, n in self._cut(first, first + span)
        ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).as_strided(size, self.strides)

    def _cut(self, begin: int, end: int) -> Iterator[_Run]:
        for path, position, numel in self.runs:
            if (low := max(begin, 0)) < (high := min(end, numel)):
                yield _Run(path, position + low * self.dtype.itemsize, high - low)
            begin, end = begin - numel, end - numel

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def float(self) -> "DiskTensor":
        return self  # values are converted to fp32 later, as they are averaged

    def contiguous(self) -> "DiskTensor":
        return self

    def __getitem__(self, part: slice) -> "DiskTensor":
        begin, end, _ = part.indices(self.numel())
        return _flat([*self._cut(begin, end)], self.dtype)

    def narrow(self, dim: int, start: int, length: int) -> "DiskTensor":
        return self[start : start + length]

    def view(self, shape: Sequence[int]) -> "DiskTensor":
        viewed = torch.empty(self.numel(), device="meta").view(shape)
        return replace(self, shape=viewed.shape, strides=viewed.stride())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.cat:
            return NotImplemented
        return _flat([run for part in args[0] for run in part[:].runs], args[0][0].dtype)


def _flat(runs: Sequence[_Run], dtype: torch.dtype) -> DiskTensor:
    return DiskTensor(runs, dtype, torch.Size([sum(run.numel for run in runs)]))


class _Unknown(dict):
    """Stands in for an object whose class only the training script has, such as its settings."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...
    def extend(self, items: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return _Unknown


_PICKLE = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)


def load(path: Path, start: int = 0, length: int | None = None) -> Any:
    """Unpickle what `torch.save` wrote to `path`, or to `length` bytes of it from `start`."""

    def on_disk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: on_disk(inner) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return [*map(on_disk, value)]
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return value
        storage, skipped = value.untyped_storage(), int(value.storage_offset())
        position = storage._checkpoint_offset
        if position is None and value.numel():
            raise UnsupportedError(
                f"torch {torch.__version__} does not tell where the tensors of {path} lie. Upgrade "
                f"it: 2.13 does, for the zip files that `torch.save` writes by default."
            )
        position = start + (position or 0) + skipped * value.itemsize
        run = _Run(path, position, storage.nbytes() // value.itemsize - skipped)
        return DiskTensor([run], value.dtype, value.shape, value.stride())

    with reading(path), path.open("rb") as file:
        saved: Any = file if length is None else _create_file_view(file, start, length)
        # Not `torch.load`: `zero.py` patches that to call this function.
        return on_disk(torch.serialization.load(saved, "meta", _PICKLE, weights_only=False))


class TorchFile:
    """A file that holds nested dicts. It has the attributes of a `DcpFolder`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        leaves = dict(_leaves(load(path)))
        self.paths = {".".join(keys): keys for keys in leaves}
        self.entries = {key: leaves[keys] for key, keys in self.paths.items()}
        self.specs = {
            key: TensorSpec(tuple(value.shape), value.dtype)
            for key, value in self.entries.items()
            if isinstance(value, DiskTensor)
        }
        for key, value in self.entries.items():
            if isinstance(value, torch.Tensor):
                raise UnsupportedError(
                    f"{path} has {key} as a {type(value).__name__}, which may be one rank's part. "
                    f"Only whole, dense tensors are read from a file."
                )

    def value(self, key: str) -> Any:
        """The value of a non-tensor entry, or the first element of a tensor."""
        value = self.entries[key]
        return value.read((slice(0, 1),) * len(value.shape)).item() if key in self.specs else value

    def tensors(self, keys: Iterable[str]) -> Tensors:
        return {key: lazy(key, self.specs[key], self.entries[key].read) for key in keys}


def _leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, dict):
        yield keys, value
        return
    for key, inner in value.items():
        yield from _leaves(inner, (*keys, str(key)))
