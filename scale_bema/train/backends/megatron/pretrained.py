"""Reading a Hugging Face model's files, each rank only the slices that it trains."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import GenerationConfig
from transformers.utils import cached_file

from scale_bema.errors import InputError
from scale_bema.sharding.shard import Shard

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read_into(targets: Iterable[tuple[Shard, torch.Tensor]], source: str, *, tied: bool) -> None:
    """Fill each shard's box in its local tensor. Files that hold none of them are not fetched."""
    files = _files_by_key(source)
    by_file = defaultdict(list)
    for shard, local in targets:
        key = shard.key
        if tied and key == "model.embed_tokens.weight" and key not in files:
            key = "lm_head.weight"  # a tied pair may be stored under either name
        if key not in files:
            raise InputError(
                f"The weights of {source} have no {shard.key}, which its config needs."
            )
        by_file[files[key]].append((key, shard, local))
    for name, wanted in by_file.items():
        with _open(source, name) as file:
            for key, shard, local in wanted:
                stored = file.get_slice(key)
                if (shape := tuple(stored.get_shape())) != shard.shape:
                    raise InputError(
                        f"{key} has shape {shape} in {source}, whose config gives {shard.shape}."
                    )
                box = (slice(a, a + n) for a, n in zip(shard.offset, shard.size, strict=True))
                shard.view(local.data).copy_(stored[tuple(box)])


def generation_config(source: str) -> GenerationConfig | None:
    found = _find(source, "generation_config.json")
    return GenerationConfig.from_pretrained(Path(found).parent) if found else None


def _files_by_key(source: str) -> dict[str, str]:
    # The order in which Transformers looks, so that both engines read the same files.
    if _find(source, _SINGLE):
        with _open(source, _SINGLE) as file:
            return dict.fromkeys(file.keys(), _SINGLE)
    if index := _find(source, _INDEX):
        return json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"]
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


def _open(source: str, name: str) -> Any:
    if (path := _find(source, name)) is None:
        raise InputError(f"The index of {source} lists {name}, which cannot be found.")
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}.") from error
