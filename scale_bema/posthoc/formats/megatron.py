"""Megatron's `torch_dist` checkpoints: DCP folders whose keys and shapes are Megatron's own."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import HuggingFaceNames
from scale_bema.errors import InputError, ScaleBemaError
from scale_bema.export.json_files import settings_in
from scale_bema.export.tensors import Tensors, lazy
from scale_bema.posthoc.formats import disk_tensor
from scale_bema.posthoc.formats.contents import Contents
from scale_bema.posthoc.formats.dcp_reader import DcpFolder
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region, Shard, TensorSpec

_NOT_WEIGHTS = re.compile(r"(^|\.)optimizer\.|_extra_state$")
_MASTER = re.compile(r"(?:.*\.)?optimizer\.state\.(?:fp32_)?param\.(.+)")
_STACKED = re.compile(r"(.*\.layers\.)(\D.*)")
_PADDED = re.compile(r"(.*\.)?(word_embeddings|output_layer)\.(weight|bias)")
_COMMON_FILE, _COMMON_KEY = "common.pt", "common_state/shard_0_1"


@dataclass(frozen=True)
class MegatronContents(Contents):
    common_state: Callable[[], Any] = dict
    """Reads what is not sharded, which has the arguments of `pretrain`."""


def wrote(saved: DcpFolder) -> bool:
    has_objects = any("/shard_" in key for key in saved.entries)
    return has_objects or "sharded_backend" in settings_in(saved.folder / "metadata.json")


def read(saved: DcpFolder) -> MegatronContents:
    specs = {key: spec for key, spec in saved.specs.items() if not _NOT_WEIGHTS.search(key)}
    masters = {
        match[1]: key
        for key, spec in saved.specs.items()
        if (match := _MASTER.fullmatch(key)) and match[1] in specs
        if spec.shape == specs[match[1]].shape and spec.dtype == torch.float32
    }
    stored = saved.tensors(masters.get(key, key) for key in specs)
    tensors = {}
    for key, spec in specs.items():
        values = stored[masters.get(key, key)]
        if match := _STACKED.fullmatch(key):
            for layer in range(spec.shape[0]):
                name, one = f"{match[1]}{layer}.{match[2]}", spec._replace(shape=spec.shape[1:])
                tensors[name] = lazy(name, one, partial(_read_layer, values, layer))
        else:
            tensors[key] = lazy(key, spec, values.read)
    description = "Megatron's fp32 masters"
    if not masters:
        description = "Megatron's working weights, as no fp32 masters are stored under their names"
    if _COMMON_KEY in saved.entries:
        common = saved.value(_COMMON_KEY)
        return MegatronContents(tensors, description, common_state=lambda: common()[0])
    common = partial(disk_tensor.load, saved.folder / _COMMON_FILE)
    return MegatronContents(tensors, description, common_state=common)


def _read_layer(stacked: LazyShard, layer: int, region: Region) -> torch.Tensor:
    return stacked.read((slice(layer, layer + 1), *region))[0]


def padded_like(tensors: Tensors, specs: Mapping[str, TensorSpec]) -> Tensors:
    """With as many rows as `specs` has to pad the vocabulary, which depends on the tensor ranks."""
    return tensors | {
        key: _assembled(key, specs[key]._replace(dtype=tensor.dtype), [tensor])
        for key, tensor in tensors.items()
        if _PADDED.fullmatch(key)
        and key in specs
        and specs[key].shape[1:] == tensor.shard.shape[1:]
    }


def in_hf_names(contents: MegatronContents, config: Any) -> Tensors:
    """Raises unless the Hugging Face `config` describes this model."""
    model = Architecture.of(config)
    _check_args(saved_args(contents), model, config)
    names, parts = HuggingFaceNames(model), defaultdict(list)
    for key, tensor in contents.tensors.items():
        whole = replace(tensor.shard, key=key, padded=bool(_PADDED.fullmatch(key)))
        for part in names.lazy([tensor._replace(shard=whole)]):
            parts[part.shard.key].append(part)
    if missing := [key for key in names.shapes if key not in parts]:
        raise InputError(f"The checkpoint has nothing for {missing[0]}.")
    return {
        key: _assembled(key, TensorSpec(names.shapes[key], some[0].dtype), some)
        for key, some in parts.items()
    }


def saved_args(contents: MegatronContents) -> dict[str, Any]:
    """Empty for a loop of one's own, and if their classes are not in this machine's Megatron."""
    with suppress(ScaleBemaError, KeyError), warnings.catch_warnings(action="ignore"):
        return vars(contents.common_state()["args"])
    return {}


def _check_args(args: Mapping[str, Any], model: Architecture, config: Any) -> None:
    """With one of these wrong the shapes can still fit, and the model computes something else."""
    rope = config.rope_parameters
    kind = rope["rope_type"]
    wanted = {
        "num_attention_heads": model.heads,
        "norm_epsilon": config.rms_norm_eps,
        "layernorm_epsilon": config.rms_norm_eps,
        "position_embedding_type": "yarn" if kind == "yarn" else "rope",
        "rotary_base": rope["rope_theta"],
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "use_rope_scaling": kind == "llama3",
        "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
        "apply_layernorm_1p": False,
        "layernorm_zero_centered_gamma": False,
        "swiglu": True,
        "softmax_type": "vanilla",
    }
    if kind == "llama3":
        wanted["rope_scaling_factor"] = rope["factor"]
    if model.experts:
        wanted |= {
            "moe_router_topk": model.experts.per_token,
            "moe_router_pre_softmax": not model.experts.renormalized,
            "moe_router_score_function": "softmax",
        }
    if not model.windows:
        wanted["window_size"] = None
    for name, value in wanted.items():
        if args.get(name, value) != value:
            raise InputError(f"The run had {name}={args[name]!r}, and the config means {value!r}.")


def _assembled(key: str, spec: TensorSpec, parts: list[LazyShard]) -> LazyShard:
    """Zeros where no part has values, as in Megatron's own load of a shorter embedding."""

    def read(region: Region) -> torch.Tensor:
        corner, size = tuple(s.start for s in region), tuple(s.stop - s.start for s in region)
        values = torch.zeros(size, dtype=torch.float32)
        assembly.fill(Shard(key, spec.shape, corner, size), values, parts)
        return values

    return lazy(key, spec, read)
