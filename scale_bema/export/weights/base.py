"""What the readers share: their result, `Weights`, and choosing the reader for a checkpoint.

The format is detected from the names of a checkpoint's files. None of them is opened.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from scale_bema.errors import CheckpointError, InputError, ScaleBemaError, UnsupportedError
from scale_bema.export.model_format import MODEL, STEMS
from scale_bema.export.tensors import Tensors, lazy
from scale_bema.file_names import LIVE_WEIGHTS, MODEL_FILES, STEP_PREFIX, TRAINER_STATE
from scale_bema.sharding.shard import Region, TensorSpec

ACCELERATE_MODEL = "pytorch_model_fsdp_0"
MEGATRON_STEP = re.compile(r"iter_[0-9]{7,}")
_ZERO_TAG = re.compile(r"global_step[0-9]+")
_TRAINER_STEP = re.compile(rf"{STEP_PREFIX}[0-9]{{8}}")
_MODEL_FILE = re.compile(r"(pytorch_|adapter_)?model(_fsdp)?\.(pt|pth|bin)")
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
# What a loop saves beside its model: the optimizer, the scheduler, each rank's random state, …
_NO_MODEL = re.compile(r"^(opt|sched|scaler|rng|meta)|train_state|rank")
_PICKLED_BY = {"zero": "DeepSpeed", "dcp": "torch.distributed.checkpoint", "torch": "torch.save"}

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
    """The tensors that are not trained, if the checkpoint says which they are."""
    stem: str = MODEL
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config of the model or adapter, if it was saved with the weights."""

    @property
    def is_model_folder(self) -> bool:
        """Whether `save_pretrained` wrote them. All others have the state dict's names."""
        return self.kind == "safetensors" and bool(self.config)

    def under(self, prefix: str) -> "Weights":
        """The weights of one submodule, with `prefix` removed from their names."""
        names = {key: key.removeprefix(prefix) for key in self.tensors if key.startswith(prefix)}
        buffers = self.buffers and {names[key] for key in self.buffers if key in names}
        tensors = {name: self.tensors[key] for key, name in names.items()}
        return replace(self, tensors=tensors, buffers=buffers)


class Location(NamedTuple):
    kind: Literal["safetensors", "trainer", "store", "zero", "dcp", "torch"]
    path: Path
    """The file, or the folder that holds the ranks' files."""

    @property
    def is_pickled(self) -> bool:
        return self.kind in _PICKLED_BY

    def check_allowed(self, allow_pickle: bool) -> None:
        if self.is_pickled and not allow_pickle:
            raise InputError(
                f"{self.path} was written by {_PICKLED_BY[self.kind]}, whose files are pickles, "
                f"and a pickle can run any code. If you trust them, pass --allow_pickle."
            )


def locate(path: Path) -> Location | None:
    """Where a checkpoint's weights are, and their format. The checkpoint may be incomplete.

    Safetensors come first, then sharded files, then a file from `torch.save` that is named for the
    model or is the only one.
    """
    if path.is_file():
        return Location("safetensors" if path.suffix == ".safetensors" else "torch", path)
    if any(any(path.glob(f"{stem}*.safetensors*")) for stem in STEMS):
        return Location("safetensors", path)
    files = [file for file in sorted(path.glob("*model*")) if _MODEL_FILE.fullmatch(file.name)]
    if not files and len(only := torch_files(path)) == 1:
        files = only
    return find_shards(path) or (Location("torch", files[0]) if files else None)


def kind_of(path: Path) -> str | None:
    return location.kind if (location := locate(path)) else None


def find_shards(folder: Path) -> Location | None:
    """Where a checkpoint's per-rank files are, even if there are safetensors beside them."""
    # Transformers, Accelerate and Lightning put DeepSpeed's tag folder inside their checkpoint.
    tags = {file.parent for file in folder.glob("*/*_states.pt")}
    tag = tags.pop() if len(tags) == 1 else folder
    for inner in (folder, folder / ACCELERATE_MODEL, folder / "model"):
        if (inner / ".metadata").exists() or any(inner.glob("*.distcp")):
            return Location("dcp", inner)
    if (tag / LIVE_WEIGHTS).is_dir():
        return Location("store", tag / LIVE_WEIGHTS)
    if any(tag.glob("*_states.pt")):
        return Location("zero", tag)
    if (folder / TRAINER_STATE).is_dir() and (folder / MODEL_FILES).is_dir():
        return Location("trainer", folder)
    # A save that was stopped before its first file. The reader then says what is missing.
    if _TRAINER_STEP.fullmatch(folder.name):
        return Location("trainer", folder)
    if _ZERO_TAG.fullmatch(folder.name):
        return Location("zero", folder)
    if MEGATRON_STEP.fullmatch(folder.name) or folder.name == ACCELERATE_MODEL:
        return Location("dcp", folder)
    return None


def torch_files(folder: Path) -> list[Path]:
    """The files that may hold a whole model, by their names."""
    files = (path for path in sorted(folder.glob("[!.]*")) if path.suffix in _TORCH_SUFFIXES)
    return [file for file in files if file.is_file() and not _NO_MODEL.search(file.name)]


def pickles_in(folder: Path) -> list[Path]:
    """The files and DCP folders in a checkpoint that may hold a state dict."""
    files = [path for path in folder.glob("*") if path.suffix in (*_TORCH_SUFFIXES, ".pkl")]
    files += folder.glob("*model*.bin")
    of_deepspeed = set(folder.glob("*_states.pt"))  # two for each rank
    dcp_folders = [metadata.parent for metadata in folder.glob("*/.metadata")]
    return sorted({*filter(Path.is_file, files), *dcp_folders} - of_deepspeed)


def opened_on_demand(
    specs: Mapping[str, TensorSpec], open_tensor: Callable[[str], Read]
) -> Tensors:
    """Tensors that are opened at their first read. Only the latest stays open, to save memory."""
    latest = lru_cache(maxsize=1)(open_tensor)

    def read(key: str, region: Region) -> torch.Tensor:
        return latest(key)(region)

    return {key: lazy(key, spec, partial(read, key)) for key, spec in specs.items()}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error of another library's reader into one of ours that names `path`."""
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
    except Exception as error:  # a bad pickle can raise anything
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if "weights_only" in cause:  # torch's advice to turn that off does not mend a file
            cause = "torch.load finds no tensor where the index has one"
        raise CheckpointError(f"{path} is incomplete or damaged: {cause.rstrip('.')}.") from None
