"""Reading a Hugging Face model's files, each rank only the slices that it trains."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from transformers import GenerationConfig
from transformers.utils import cached_file

from scale_bema.errors import InputError
from scale_bema.export.json_files import settings_in
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import Shard
from scale_bema.weights import open_weights

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_into(targets: Iterable[tuple[Shard, torch.Tensor]], source: str, *, tied: bool) -> None:
    """Fill each shard's box in its local tensor. Files that hold none of them are not fetched."""
    targets = list(targets)
    keys = {shard.key for shard, _ in targets}
    if tied and _EMBEDDING in keys:
        keys.add(_HEAD)  # a tied pair may be stored under either name
    tensors = open_weights(_fetch(source, keys), only=keys).tensors
    if tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])
    for shard, local in targets:
        if (stored := tensors.get(shard.key)) is None:
            raise InputError(
                f"The weights of {source} have no {shard.key}, which its config needs."
            )
        if (shape := stored.shard.shape) != shard.shape:
            raise InputError(
                f"{shard.key} has shape {shape} in {source}, whose config gives {shard.shape}."
            )
        assembly.fill(shard, shard.view(local.data), [stored])


def generation_config(source: str) -> GenerationConfig | None:
    found = _find(source, "generation_config.json")
    return GenerationConfig.from_pretrained(Path(found).parent) if found else None


def _fetch(source: str, keys: Collection[str]) -> Path:
    """The folder of `source`, with at least the files that hold `keys`."""
    # The order in which Transformers looks, so that both engines read the same files.
    if single := _find(source, _SINGLE):
        return Path(single).parent
    if index := _find(source, _INDEX):
        files = settings_in(Path(index)).get("weight_map", {})
        for name in {files[key] for key in keys if key in files}:
            _find(source, name)
        return Path(index).parent
    raise InputError(
        f"{source} has neither {_SINGLE} nor {_INDEX}, which the Megatron engine reads."
    )


def _find(source: str, name: str) -> str | None:
    return cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
