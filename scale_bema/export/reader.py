"""Reading the weights of a Hugging Face folder a few rows at a time, with no file kept open."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from scale_bema.checkpoint import tensor_file
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.model_format import ADAPTER, DIFFUSERS, MODEL, STEMS
from scale_bema.export.source_files import HUB_PATTERNS, copy_model_files
from scale_bema.export.tensors import Tensors, spec_of
from scale_bema.sharding.shard import LazyShard, Shard, TensorSpec

TRAINER_STATE = "trainer_state.json"
"""The last file that the Trainer writes to a checkpoint."""

_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|pkl|distcp)(\.index\.json)?")
_TRAINING_FILES = (TRAINER_STATE, "latest")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")
_HUB_FILES = ["config.json", "adapter_config.json", *(f"{stem}*.safetensors*" for stem in STEMS)]


class _Entry(NamedTuple):
    spec: TensorSpec
    file_offset: int


class ModelFolder:
    """A model or PEFT adapter in safetensors files, whose headers have been checked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._converted: Tensors | None = None
        try:
            self.is_adapter = any(any(folder.glob(name)) for name in _ADAPTER_FILES)
            self.stem = ADAPTER if self.is_adapter else MODEL
            if self.stem == MODEL and any(folder.glob(f"{DIFFUSERS}*")):
                self.stem = DIFFUSERS
            self._files = self._open(self.stem)
            config = folder / ("adapter_config.json" if self.is_adapter else "config.json")
            # The Trainer saves a plain `nn.Module` without a config.
            self.config = _read_json(config) if self.is_adapter or config.exists() else {}
        except OSError as error:
            raise CheckpointError(
                f"{error.filename or folder} cannot be read: {error.strerror or error}."
            ) from None

    @classmethod
    def find(cls, name: str) -> "ModelFolder":
        """A folder, or a model on the Hugging Face Hub."""
        if Path(name).is_dir():
            return cls(Path(name))
        if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise InputError(f"{name} is not a folder.")
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(name, allow_patterns=_HUB_FILES + HUB_PATTERNS)
        except Exception as error:  # the client's, or those of whichever HTTP library it uses
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{name} is not a folder, and could not be fetched from the Hub: {cause}"
            ) from None
        return cls(Path(folder))

    def convert(self, conversion: Callable[[Tensors], Tensors]) -> None:
        """From now on, show the tensors that `conversion` makes of those in the files."""
        self._converted = conversion({key: self.piece(key) for key in self.specs()})

    def specs(self) -> dict[str, TensorSpec]:
        if self._converted:
            return {key: spec_of(tensor) for key, tensor in self._converted.items()}
        return {key: entry.spec for table in self._files.values() for key, entry in table.items()}

    def piece(self, key: str) -> LazyShard:
        """A whole tensor, read lazily."""
        if self._converted:
            return self._converted[key]
        path = next(path for path, table in self._files.items() if key in table)
        spec, file_offset = self._files[path][key]
        read = functools.partial(tensor_file.read, path, file_offset, spec)
        return LazyShard(Shard.whole(key, spec.shape), spec.dtype, read)

    def copy_extras(self, target: Path) -> None:
        """Copy the model's files, and the others too: a class of one's own may read any of them."""
        others = []
        for entry in self.folder.iterdir():
            files = [path for path in (entry, *entry.rglob("*")) if path.is_file()]
            is_weights = any(_TENSOR_FILE.fullmatch(path.name) for path in files)
            if not (is_weights or entry.name.startswith(".") or entry.name in _TRAINING_FILES):
                others += files
        copy_model_files(self.folder, target, others)

    def _open(self, stem: str) -> dict[Path, Mapping[str, _Entry]]:
        single = self.folder / f"{stem}.safetensors"
        index = self.folder / f"{stem}.safetensors.index.json"
        if single.exists():  # also Transformers' choice when both are there
            return {single: _read_header(single)}
        if not index.exists():
            raise CheckpointError(f"{self.folder} {self._why_no_weights(stem)}")
        files = _read_json(index).get("weight_map")
        if not (files and isinstance(files, dict) and all(type(n) is str for n in files.values())):
            raise CheckpointError(f"{index} is damaged: it has no weight_map.")
        tables = {name: _read_header(self.folder / name) for name in dict.fromkeys(files.values())}
        for key, name in files.items():
            if key not in tables[name]:
                raise CheckpointError(f"{self.folder / name} lacks {key}, which its index lists.")
        if sum(map(len, tables.values())) != len(files):
            raise CheckpointError(f"{index} does not list all the tensors in its files.")
        return {self.folder / name: table for name, table in tables.items()}

    def _why_no_weights(self, stem: str) -> str:
        names = sorted(path.name for path in self.folder.iterdir())
        if any(re.fullmatch(rf"{stem}-\d+-of-\d+\.safetensors", name) for name in names):
            return f"is incomplete: it has shards, but no {stem}.safetensors.index.json."
        for name in names:
            if re.fullmatch(r"(pytorch|adapter)_model(-\d+-of-\d+)?\.bin", name):
                return (
                    f"has {name}, and only safetensors are read. `from_pretrained` and then "
                    f"`save_pretrained` convert it."
                )
            if name.startswith(("global_step", "pytorch_model_fsdp")):
                return (
                    f"has its weights only in {name}, as the ranks' shards. Gather them into "
                    f"safetensors with zero_to_fp32.py or `accelerate merge-weights`."
                )
        return f"is incomplete: it has no {stem}.safetensors."


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return content


def _read_header(path: Path) -> Mapping[str, _Entry]:
    """safetensors validates the file. Reading through it would parse the header for each block."""
    with path.open("rb") as file:
        try:
            with safe_open(path, framework="numpy"):
                return _parse_header(file.read(int.from_bytes(file.read(8), "little")))
        except SafetensorError as error:
            raise CheckpointError(f"{path} is incomplete or damaged: {error}.") from None
        except KeyError as error:
            raise CheckpointError(f"{path} holds {error} tensors, which are not read.") from None


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> Mapping[str, _Entry]:
    """A run's checkpoints have equal headers, so hundreds of them share one table."""
    return {
        key: _Entry(
            TensorSpec(tuple(entry["shape"]), DTYPES[entry["dtype"]]),
            8 + len(header) + entry["data_offsets"][0],
        )
        for key, entry in json.loads(header).items()
        if key != "__metadata__"
    }
