"""Checking that a GPTModel equals the Hugging Face model that it is to be exported as."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.utils import is_layer_window_attention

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
    for name, expected, actual in _settings(hf_config, model):
        if actual != expected:
            raise InputError(
                f"The Megatron model has {name}={actual!r}, and the Hugging Face config describes "
                f"one with {expected!r}."
            )
    (frequencies, scale), (expected, expected_scale) = model_frequencies(model), _rotary(hf_config)
    same = frequencies.shape == expected.shape and frequencies.allclose(expected, 1e-4, 0)
    if not same or not math.isclose(scale, expected_scale, rel_tol=1e-6):
        raise InputError(
            f"The Megatron model scales its rotary frequencies otherwise than the Hugging Face "
            f"config, which has {hf_config.rope_parameters}."
        )


def _settings(hf_config: Any, model: Any) -> list[tuple[str, Any, Any]]:
    """Megatron's name for each, its value by the Hugging Face config, and the model's."""
    wanted, config, rope = Architecture.of(hf_config), model.config, hf_config.rope_parameters
    positions = "yarn" if rope["rope_type"] == "yarn" else "rope"
    scale = wanted.head_dim**-0.5
    settings = [
        ("num_attention_heads", wanted.heads, config.num_attention_heads),
        ("num_query_groups", wanted.kv_heads, config.num_query_groups),
        ("normalization", "RMSNorm", config.normalization),
        ("layernorm_epsilon", hf_config.rms_norm_eps, config.layernorm_epsilon),
        ("layernorm_zero_centered_gamma", False, config.layernorm_zero_centered_gamma),
        ("activation_func", "silu", getattr(config.activation_func, "__name__", None)),
        ("gated_linear_unit", True, config.gated_linear_unit),
        ("position_embedding_type", positions, getattr(model, "position_embedding_type", None)),
        ("rotary_interleaved", False, config.rotary_interleaved),
        ("rotary_percent", 1.0, getattr(model, "rotary_percent", None)),
        ("rotary_base", rope["rope_theta"], getattr(model, "rotary_base", 0)),
        ("softmax_scale", round(scale, 7), round(config.softmax_scale or scale, 7)),
        ("sliding windows by layer", wanted.windows, sliding_windows(config)),
    ]
    if experts := wanted.experts:
        settings += [
            ("num_moe_experts", experts.count, config.num_moe_experts),
            ("moe_router_topk", experts.per_token, config.moe_router_topk),
            ("moe_router_pre_softmax", not experts.renormalized, config.moe_router_pre_softmax),
        ]
    return settings


def sliding_windows(config: Any) -> dict[int, int]:
    """A Megatron config's windows, as `Architecture.windows` has them."""
    if not config.window_size:
        return {}
    before, after = config.window_size
    if before < 0 or after:
        raise InputError(
            f"The Megatron model has window_size={config.window_size}, and a Hugging Face window "
            f"has a fixed length and ends at its token."
        )
    return {
        layer: before + 1
        for layer in range(config.num_layers)
        if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer + 1)
    }


def model_frequencies(model: Any) -> tuple[torch.Tensor, float]:
    """A GPTModel's rotary angles at position 1, and the factor on their sines and cosines."""
    table = model.rotary_pos_emb.get_emb(2)
    angles, scale = table if isinstance(table, tuple) else (table, 1.0)
    return angles[1].flatten().chunk(2)[0].cpu(), float(scale)


def rotary_frequencies(hf_config: Any) -> torch.Tensor:
    return _rotary(hf_config)[0]


def _rotary(hf_config: Any) -> tuple[torch.Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and seldom needed

    if (kind := hf_config.rope_parameters["rope_type"]) != "default":
        return ROPE_INIT_FUNCTIONS[kind](hf_config)
    width = Architecture.of(hf_config).head_dim
    return hf_config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width), 1.0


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
