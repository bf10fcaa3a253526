"""Reading the weights of a Hugging Face folder a few rows at a time, with no file kept open."""

import functools
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from scale_bema.checkpoint import tensor_file
from scale_bema.checkpoint.tensor_file import DTYPES
from scale_bema.errors import CheckpointError, InputError
from scale_bema.export.model_format import ADAPTER, DIFFUSERS, MODEL
from scale_bema.export.source_files import HUB_PATTERNS
from scale_bema.export.tensors import lazy
from scale_bema.export.weights.base import Weights
from scale_bema.sharding.names import plain_name
from scale_bema.sharding.shard import TensorSpec

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")


class _Entry(NamedTuple):
    spec: TensorSpec
    file_offset: int


Tables = dict[Path, Mapping[str, _Entry]]


def read(path: Path, only: Collection[str] | None = None) -> Weights:
    """A folder's model or PEFT adapter, or one file. `only` is as in `open_weights`."""
    stem, config = MODEL, path / "config.json"
    try:
        if any(any(path.glob(name)) for name in _ADAPTER_FILES):
            stem, config = ADAPTER, path / "adapter_config.json"
        elif any(path.glob(f"{DIFFUSERS}*")):
            stem = DIFFUSERS
        tables = {path: _read_header(path)} if path.is_file() else _tables(path, stem, only)
        # The Trainer saves a plain `nn.Module` without a config.
        settings = _read_json(config) if stem == ADAPTER or config.exists() else {}
    except OSError as error:
        raise CheckpointError(
            f"{error.filename or path} cannot be read: {error.strerror or error}."
        ) from None
    tensors = {
        plain_name(key): lazy(key, spec, functools.partial(tensor_file.read, file, offset, spec))
        for file, table in tables.items()
        for key, (spec, offset) in table.items()
    }
    return Weights(path, "safetensors", tensors, "the safetensors", stem=stem, config=settings)


def fetch(name: str, *, weights: bool) -> Path:
    """`name` if it is a path. Otherwise download that Hub model, with or without its `weights`."""
    if Path(name).exists():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} is not a folder.")
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", *HUB_PATTERNS, *(["*model*.safetensors*"] if weights else [])]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the client's, or those of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder, and could not be fetched from the Hub: {cause}"
        ) from None


def _tables(folder: Path, stem: str, only: Collection[str] | None) -> Tables:
    """The header of each weights file, checked against the index."""
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():  # also Transformers' choice when both are there
        return {single: _read_header(single)}
    if not index.exists():
        has_shards = any(folder.glob(f"{stem}-*-of-*.safetensors"))
        lack = f"shards, but no {index.name}" if has_shards else f"no {single.name}"
        raise CheckpointError(f"{folder} is incomplete: it has {lack}.")
    files = _read_json(index).get("weight_map")
    if not (files and isinstance(files, dict) and all(type(n) is str for n in files.values())):
        raise CheckpointError(f"{index} is damaged: it has no weight_map.")
    needed = {key: folder / name for key, name in files.items() if only is None or key in only}
    tables = {file: _read_header(file) for file in dict.fromkeys(needed.values())}
    for key, file in needed.items():
        if key not in tables[file]:
            raise CheckpointError(f"{file} lacks {key}, which its index lists.")
    if only is None and sum(map(len, tables.values())) != len(files):
        raise CheckpointError(f"{index} does not list all the tensors in its files.")
    return tables


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return content


def _read_header(path: Path) -> Mapping[str, _Entry]:
    """safetensors only validates the file: its reads would map all of it, or load whole tensors."""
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
