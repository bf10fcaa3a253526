"""Converting a checkpoint's tensors between Megatron's names and a Hugging Face model's.

The mapping itself is the one that the hook exports with, `engines.megatron.hf_names`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import HuggingFaceNames
from scale_bema.errors import InputError
from scale_bema.export.tensors import Tensors, lazy, spec_of
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Region, Shard, TensorSpec

# Megatron pads the vocabulary, to a size that depends on the number of tensor-parallel ranks.
_PADDED = re.compile(r"(.*\.)?(word_embeddings|output_layer)\.(weight|bias)")


def used_in(tensors: Tensors) -> bool:
    return "embedding.word_embeddings.weight" in tensors


def to_hf(config: Any, tensors: Tensors) -> Tensors:
    """Convert Megatron's `tensors`. Raises unless they are exactly those of `config`'s model."""
    names, parts = HuggingFaceNames(Architecture.of(config)), defaultdict(list)
    for key, tensor in tensors.items():
        for part in names.lazy([tensor._replace(shard=_whole(key, tensor))]):
            parts[part.shard.key].append(part)
    if missing := [key for key in names.shapes if key not in parts]:
        raise InputError(f"The checkpoint has nothing for {missing[0]}.")
    return {
        key: _assembled(key, TensorSpec(names.shapes[key], some[0].dtype), some)
        for key, some in parts.items()
    }


def from_hf(config: Any, like: Tensors, tensors: Tensors) -> Tensors:
    """Convert `tensors` to the names and shapes of `like`, which also supplies the padding rows."""
    names, converted = HuggingFaceNames(Architecture.of(config)), {}
    for key, own in like.items():
        sources = names.sources(_whole(key, own))
        if all(rows.key in tensors for _, rows in sources):
            parts = [own] if _PADDED.fullmatch(key) else []
            for box, rows in sources:
                read = partial(_read_rows, tensors[rows.key], rows)
                parts.append(LazyShard(box, own.dtype, read))
            converted[key] = _assembled(key, spec_of(own), parts)
    return converted


def padded_like(like: Tensors, tensors: Tensors) -> Tensors:
    """`tensors`, with their vocabulary padded to as many rows as in `like`."""
    return tensors | {
        key: _assembled(key, TensorSpec(like[key].shard.shape, tensor.dtype), [tensor])
        for key, tensor in tensors.items()
        if _PADDED.fullmatch(key) and key in like
        if like[key].shard.shape[1:] == tensor.shard.shape[1:]
    }


def check_args(args: Mapping[str, Any], config: Any) -> None:
    """Compare a run's arguments with `config`, for what changes the logits but not the shapes."""
    model, rope = Architecture.of(config), config.rope_parameters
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
        "window_size": (max(model.windows.values()) - 1, 0) if model.windows else None,
    }
    if kind == "llama3":
        wanted["rope_scaling_factor"] = rope["factor"]
    if model.experts:
        wanted |= {
            "moe_router_topk": model.experts.per_token,
            "moe_router_pre_softmax": not model.experts.renormalized,
            "moe_router_score_function": "softmax",
        }
    for name, value in wanted.items():
        had = args.get(name, value)
        if (tuple(had) if isinstance(had, list) else had) != value:
            raise InputError(f"The run had {name}={had!r}, and the config means {value!r}.")


def _whole(key: str, tensor: LazyShard) -> Shard:
    return replace(tensor.shard, key=key, padded=bool(_PADDED.fullmatch(key)))


def _read_rows(source: LazyShard, rows: Shard, region: Region) -> torch.Tensor:
    """`region` may begin with the index of an expert, which `source` does not have."""
    experts = len(region) - len(rows.shape)
    wanted, *inner = region[experts:]
    first = rows.offset[0]
    values = source.read((slice(first + wanted.start, first + wanted.stop), *inner))
    return values[(None,) * experts]


def _assembled(key: str, spec: TensorSpec, parts: list[LazyShard]) -> LazyShard:
    """Join `parts` into one tensor. Gaps are zeros, as when Megatron loads a shorter embedding."""

    def read(region: Region) -> torch.Tensor:
        box = Shard.whole(key, spec.shape).part(region)
        values = torch.zeros(box.size, dtype=torch.float32)
        assembly.fill(box, values, parts)
        return values

    return lazy(key, spec, read)
