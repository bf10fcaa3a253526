"""What a reader makes of a checkpoint: whole tensors whose values are still on disk."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import torch

from scale_bema.errors import CheckpointError, ScaleBemaError, UnsupportedError
from scale_bema.export.model_format import MODEL
from scale_bema.export.tensors import Tensors, lazy
from scale_bema.sharding.shard import Region, TensorSpec

Read = Callable[[Region], torch.Tensor]


@dataclass(frozen=True)
class Weights:
    path: Path
    """The checkpoint's folder or file."""
    kind: Literal["safetensors", "trainer", "store", "zero", "megatron", "state_dict"]
    tensors: Tensors
    """Each has the model's dtype, though its reads may give fp32 masters."""
    description: str
    """Which weights these are, for the user."""
    buffers: Collection[str] | None = None
    """The tensors that are not trained, if the checkpoint tells."""
    stem: str = MODEL
    config: Mapping[str, Any] = field(default_factory=dict)
    """That of the model or adapter, if it was saved with the weights."""

    @property
    def is_model_folder(self) -> bool:
        """Whether `save_pretrained` wrote them. Any others have the names that are in memory."""
        return self.kind == "safetensors" and bool(self.config)

    def under(self, prefix: str) -> "Weights":
        """The part that is one module."""
        names = {key: key.removeprefix(prefix) for key in self.tensors if key.startswith(prefix)}
        buffers = self.buffers and {names[key] for key in self.buffers if key in names}
        tensors = {name: self.tensors[key] for key, name in names.items()}
        return replace(self, tensors=tensors, buffers=buffers)


def deferred(specs: Mapping[str, TensorSpec], locate: Callable[[str], Read]) -> Tensors:
    """Tensors whose pieces are looked up when they are read, and kept for one tensor only."""
    latest = lru_cache(maxsize=1)(locate)

    def read(key: str, region: Region) -> torch.Tensor:
        return latest(key)(region)

    return {key: lazy(key, spec, partial(read, key)) for key, spec in specs.items()}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path` in whatever another library's reader raises. A bad pickle can raise anything."""
    try:
        yield
    except ScaleBemaError:
        raise
    except ImportError as error:
        raise UnsupportedError(
            f"Reading {path} needs the libraries that wrote it, and one is not installed: {error}."
        ) from None
    except NotImplementedError as error:
        raise UnsupportedError(f"{path} cannot be read: {error}") from None
    except PermissionError as error:
        raise CheckpointError(f"{error.filename} cannot be read: {error.strerror}.") from None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "weights_only" in cause:  # torch's advice to turn that off does not mend a file
            cause = "torch.load finds no tensor where the index has one"
        raise CheckpointError(f"{path} is incomplete or damaged: {cause.rstrip('.')}.") from None
