"""Checking that a GPTModel equals the Hugging Face model that it is to be exported as."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import tensor_shapes
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard


@dataclass
class HuggingFaceModel:
    """Stands in for a Transformers model in an export, which reads only these attributes."""

    config: Any
    generation_config: Any = None
    main_input_name: str = "input_ids"


def check_same_function(hf_config: Any, model: Any) -> None:
    """Refuse a GPTModel whose weights would fit the config's model, and compute something else."""
    wanted, config = Architecture.of(hf_config), model.config
    for name, expected, actual in [
        ("num_attention_heads", wanted.heads, config.num_attention_heads),
        ("num_query_groups", wanted.kv_heads, config.num_query_groups),
        ("normalization", "RMSNorm", config.normalization),
        ("layernorm_epsilon", hf_config.rms_norm_eps, config.layernorm_epsilon),
        ("layernorm_zero_centered_gamma", False, config.layernorm_zero_centered_gamma),
        ("activation_func", "silu", getattr(config.activation_func, "__name__", None)),
        ("position_embedding_type", "rope", getattr(model, "position_embedding_type", None)),
        ("rotary_interleaved", False, config.rotary_interleaved),
        ("rotary_percent", 1.0, getattr(model, "rotary_percent", None)),
        ("rotary_base", hf_config.rope_parameters["rope_theta"], getattr(model, "rotary_base", 0)),
    ]:
        if actual != expected:
            raise InputError(
                f"The Megatron model has {name}={actual!r}, and the Hugging Face config describes "
                f"one with {expected!r}."
            )
    rotary = model.rotary_pos_emb
    frequencies = rotary.inv_freq.cpu() / (rotary.seq_len_interpolation_factor or 1)
    expected = rotary_frequencies(hf_config)
    if frequencies.shape != expected.shape or not frequencies.allclose(expected, 1e-4, 0):
        raise InputError(
            f"The Megatron model scales its rotary frequencies otherwise than the Hugging Face "
            f"config, which has {hf_config.rope_parameters}."
        )


def rotary_frequencies(hf_config: Any) -> torch.Tensor:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and seldom needed

    if (kind := hf_config.rope_parameters["rope_type"]) != "default":
        return ROPE_INIT_FUNCTIONS[kind](hf_config)[0]
    width = Architecture.of(hf_config).head_dim
    return hf_config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)


def check_complete(hf_config: Any, shards: Iterable[Shard]) -> None:
    """Refuse a GPTModel that would leave a tensor of the export empty. A collective."""
    shapes = tensor_shapes(Architecture.of(hf_config))
    mine = dict.fromkeys(shapes, 0)
    for shard in shards:
        mine[shard.key] += shard.numel * shard.owned
    for (key, shape), count in zip(
        shapes.items(), ranks.all_reduce_sum([*mine.values()]), strict=True
    ):
        if count != math.prod(shape):
            raise InputError(
                f"The Hugging Face config describes a model with {key} of shape {shape}, and the "
                f"Megatron model has {int(count)} elements for it."
            )
