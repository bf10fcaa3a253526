"""Megatron's `torch_dist` checkpoints: DCP folders whose keys and shapes are Megatron's own."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scale_bema.errors import ScaleBemaError
from scale_bema.export.config_files import settings_in
from scale_bema.export.tensors import Tensors, blocks, lazy
from scale_bema.export.weights import stores, torch_file
from scale_bema.export.weights.base import MEGATRON_STEP, Weights
from scale_bema.export.weights.dcp import METADATA, DcpFolder
from scale_bema.file_names import CALLBACK_STATE, LIVE_WEIGHTS
from scale_bema.sharding.shard import LazyShard, Region, Shape

TRACKER = "latest_checkpointed_iteration.txt"
_OPTIMIZER = re.compile(r"(^|\.)optimizer\.")
_MASTER = re.compile(r"(?:.*\.)?optimizer\.state\.(?:fp32_)?param\.(.+)")
_STACKED = re.compile(r"(.*\.layers\.)(\D.*)")
_COMMON_FILE, _COMMON_KEY = "common.pt", "common_state/shard_0_1"
_FSDP_ARGS = "args"


def is_checkpoint(saved: DcpFolder) -> bool:
    """Whether Megatron wrote this DCP folder."""
    has_objects = any("/shard_" in key for key in saved.entries)
    has_backend = "sharded_backend" in settings_in(saved.path / "metadata.json")
    return has_objects or has_backend or _is_fsdp_with_live_weights(saved)


def _is_fsdp_with_live_weights(saved: DcpFolder) -> bool:
    """`fsdp_dtensor` names tensors unlike the BEMA state, so our callback also saves its own."""
    return _FSDP_ARGS in saved.entries and (saved.path / LIVE_WEIGHTS).is_dir()


def read(saved: DcpFolder) -> Weights:
    """Megatron stacks a tensor across layers. This splits it by layer, as the BEMA state does."""
    if _is_fsdp_with_live_weights(saved):
        return replace(stores.read_store(saved.path / LIVE_WEIGHTS), path=saved.path)
    keys = _weight_keys(saved)
    # Only a fully reshardable optimizer stores its masters under the weights' names.
    masters = {
        match[1]: key
        for key, spec in saved.specs.items()
        if (match := _MASTER.fullmatch(key)) and match[1] in saved.specs
        if spec.shape == saved.specs[match[1]].shape and spec.dtype == torch.float32
    }
    stored, tensors = saved.tensors([*keys, *masters.values()]), {}
    for key in keys:
        whole = stored[key]
        if key in masters:
            whole = whole._replace(read=partial(_read_master, whole, stored[masters[key]]))
        for name, index in _layers(key, whole.shard.shape):
            spec = saved.specs[key]._replace(shape=whole.shard.shape[len(index) :])
            tensors[name] = lazy(name, spec, partial(_read_layer, whole, index))
    description = "Megatron's fp32 masters"
    if (saved.path / LIVE_WEIGHTS).is_dir():  # the callback adds them where the weights are FP8
        live = stores.read_store(saved.path / LIVE_WEIGHTS)
        tensors |= {name: tensor for name, tensor in live.tensors.items() if name in tensors}
        description = live.description
    elif not masters:
        description = "Megatron's working weights, as no fp32 masters are stored under their names"
    return Weights(saved.path, "megatron", tensors, description)


def write(source: Path, tensors: Tensors, root: Path) -> None:
    """Copy the checkpoint `source` into a new root, with other weights and no optimizer."""
    saved = DcpFolder(source)
    # A folder without an iteration in its name becomes `release`, which loads as iteration 0.
    name = source.resolve().name if MEGATRON_STEP.fullmatch(source.resolve().name) else "release"
    ours = f"*{CALLBACK_STATE}*", f"*{LIVE_WEIGHTS}*"
    stale = shutil.ignore_patterns("*.distcp", METADATA, "integrity.json", *ours)
    shutil.copytree(source, root / name, ignore=stale, copy_function=shutil.copyfile)

    def chunks(key: str) -> Iterator[tuple[Shape, torch.Tensor]]:
        for layer, index in _layers(key, saved.specs[key].shape):
            for region in blocks(tensors[layer]):
                values = tensors[layer].read(region).to(saved.specs[key].dtype)
                yield (*index, *(part.start for part in region)), values[(None,) * len(index)]

    kept = [key for key in saved.entries if not _OPTIMIZER.search(key)]
    saved.copy(root / name, kept, {key: chunks(key) for key in _weight_keys(saved)})
    (root / TRACKER).write_text(name if name == "release" else str(int(name.partition("_")[2])))


def saved_args(folder: Path) -> Any:
    """The `args` that `pretrain` saved, or None if a custom loop wrote the checkpoint."""
    with suppress(ScaleBemaError, KeyError), warnings.catch_warnings(action="ignore"):
        if (folder / _COMMON_FILE).exists():
            return torch_file.load(folder / _COMMON_FILE)["args"]
        saved = DcpFolder(folder)
        if _FSDP_ARGS in saved.entries:
            return saved.value(_FSDP_ARGS)
        return saved.value(_COMMON_KEY)[0]["args"]
    return None


def _weight_keys(saved: DcpFolder) -> list[str]:
    return [k for k in saved.specs if not _OPTIMIZER.search(k) and not k.endswith("_extra_state")]


def _layers(key: str, shape: Shape) -> list[tuple[str, Shape]]:
    """The name of each tensor that is stored under `key`, with its index there."""
    if match := _STACKED.fullmatch(key):
        return [(f"{match[1]}{layer}.{match[2]}", (layer,)) for layer in range(shape[0])]
    return [(key, ())]


def _read_layer(whole: LazyShard, index: Shape, region: Region) -> torch.Tensor:
    return whole.read((*(slice(n, n + 1) for n in index), *region))[(0,) * len(index)]


def _read_master(weight: LazyShard, master: LazyShard, region: Region) -> torch.Tensor:
    """Read fp32 masters. A stored value is the master only if it rounds to the stored weight.

    Transformer Engine's precision-aware Adam stores a remainder in its place: the master's bits
    minus those of the bf16 weight, as a whole number.
    """
    rounded, stored = weight.read(region), master.read(region)
    values = rounded.float()
    if rounded.dtype is torch.bfloat16:
        # At -2**15 a master lies halfway between two weights, and might round to the other.
        remainders = stored.clamp(1 - 2**15, 2**15 - 1).int()
        restored = (values.view(torch.int32) + remainders).view(torch.float32)
        values = torch.where(restored.isfinite(), restored, values)
    return torch.where(stored.to(rounded.dtype) == rounded, stored, values)
