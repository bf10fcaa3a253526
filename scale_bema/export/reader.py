"""Reading the weights of a Hugging Face folder a few rows at a time, with no file kept open."""

import functools
import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from scale_bema.checkpoint import tensor_file
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import CheckpointError, InputError
from scale_bema.sharding.shard import LazyShard, Region, Shard, TensorSpec

TRAINER_STATE = "trainer_state.json"
"""The last file that the Trainer writes to a checkpoint."""

_TENSORS = re.compile(r".*\.(safetensors|bin|pt|pth|pkl|distcp)(\.index\.json)?")
_TRAINING = (TRAINER_STATE, "latest", "zero_to_fp32.py")


class _Entry(NamedTuple):
    spec: TensorSpec
    position: int


class ModelFolder:
    """A model or PEFT adapter in safetensors files, whose headers have been checked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.is_adapter = any(folder.glob("adapter_config.json")) or any(
                folder.glob("adapter_model.*")
            )
            self._files = self._open("adapter_model" if self.is_adapter else "model")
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

        wanted = [
            "config.json",
            "model*.safetensors*",
            "adapter_config.json",
            "adapter_model.safe*",
        ]
        try:
            folder = snapshot_download(name, allow_patterns=wanted)
        except Exception as error:  # the client's, or those of whichever HTTP library it uses
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{name} is not a folder, and could not be fetched from the Hub: {cause}"
            ) from None
        return cls(Path(folder))

    def specs(self) -> dict[str, TensorSpec]:
        return {key: entry.spec for table in self._files.values() for key, entry in table.items()}

    def piece(self, key: str) -> LazyShard:
        """A whole tensor, which is read in runs of whole rows."""
        path = next(path for path, table in self._files.items() if key in table)
        (shape, dtype), position = self._files[path][key]

        def read(region: Region) -> torch.Tensor:
            values = torch.empty([part.stop - part.start for part in region], dtype=dtype)
            skipped = region[0].start * math.prod(shape[1:]) * dtype.itemsize if region else 0
            try:
                with path.open("rb") as file:
                    file.seek(position + skipped)
                    whole = file.readinto(tensor_file.raw(values)) == values.nbytes
            except FileNotFoundError:
                whole = False
            if not whole:
                raise CheckpointError(f"{path} was deleted or cut short while it was being read.")
            return values

        return LazyShard(Shard.whole(key, shape), dtype, read)

    def copy_extras(self, target: Path) -> None:
        """Config, tokenizer and model code: all but tensors and the state of training."""
        for path in self.folder.iterdir():
            if path.name.startswith(".") or path.name in _TRAINING or _TENSORS.fullmatch(path.name):
                continue
            if path.is_file():
                shutil.copyfile(path, target / path.name)
            elif not any(_TENSORS.fullmatch(inner.name) for inner in path.rglob("*")):
                shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)

    def _open(self, stem: str) -> dict[Path, Mapping[str, _Entry]]:
        single = self.folder / f"{stem}.safetensors"
        index = self.folder / f"{stem}.safetensors.index.json"
        if single.exists():  # also Transformers' choice when both are there
            return {single: _read_table(single)}
        if not index.exists():
            raise CheckpointError(f"{self.folder} {self._why_no_weights(stem)}")
        homes = _read_json(index).get("weight_map")
        if not (homes and isinstance(homes, dict) and all(type(n) is str for n in homes.values())):
            raise CheckpointError(f"{index} is damaged: it has no weight_map.")
        tables = {name: _read_table(self.folder / name) for name in dict.fromkeys(homes.values())}
        for key, name in homes.items():
            if key not in tables[name]:
                raise CheckpointError(f"{self.folder / name} lacks {key}, which its index lists.")
        if sum(map(len, tables.values())) != len(homes):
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


def _read_table(path: Path) -> Mapping[str, _Entry]:
    """The library checks the file, but would parse its header again for every block."""
    with path.open("rb") as file:
        try:
            with safe_open(path, framework="numpy"):
                return _parse(file.read(int.from_bytes(file.read(8), "little")))
        except SafetensorError as error:
            raise CheckpointError(f"{path} is incomplete or damaged: {error}.") from None
        except KeyError as error:
            raise CheckpointError(f"{path} holds {error} tensors, which are not read.") from None


@functools.lru_cache(maxsize=1024)
def _parse(header: bytes) -> Mapping[str, _Entry]:
    """A run's checkpoints have equal headers, so hundreds of them share one table."""
    return {
        key: _Entry(
            TensorSpec(tuple(entry["shape"]), DTYPES[entry["dtype"]]),
            8 + len(header) + entry["data_offsets"][0],
        )
        for key, entry in json.loads(header).items()
        if key != "__metadata__"
    }
