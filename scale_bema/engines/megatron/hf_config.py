"""The config of the Hugging Face class that is nearest to a GPTModel.

Nothing here says that the two are equal. `hf_model` checks a derived config as it does a user's.
"""

import math
from collections.abc import Mapping
from typing import Any

from scale_bema.engines.megatron.hf_model import model_frequencies, sliding_windows

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# Megatron's `rope_scaling` has these constants of Llama 3.1 built in.
_LOW_FREQ_FACTOR, _HIGH_FREQ_FACTOR, _ORIGINAL_LENGTH = 1.0, 4.0, 8192


def nearest_config(model: Any, overrides: Mapping[str, Any]) -> Any:
    """`overrides` are settings that the model cannot tell, such as the unpadded vocabulary."""
    from transformers import AutoConfig  # slow, and seldom needed

    config = model.config
    kind, own = _moe(config) if config.num_moe_experts else _dense(config)
    settings = {
        "architectures": [_CLASSES[kind]],
        "vocab_size": model.vocab_size,
        "bos_token_id": None,
        "eos_token_id": None,
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_query_groups,
        "head_dim": config.kv_channels,
        "rms_norm_eps": config.layernorm_epsilon,
        "attention_dropout": config.attention_dropout,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "max_position_embeddings": model.max_sequence_length,
        "rope_parameters": {"rope_theta": float(model.rotary_base), **_rope_scaling(model)},
    }
    return AutoConfig.for_model(kind, **settings | own | dict(overrides))


def _dense(config: Any) -> tuple[str, dict[str, Any]]:
    windows = sliding_windows(config)
    if not config.qk_layernorm and (config.add_bias_linear or not config.add_qkv_bias):
        if windows and not config.add_bias_linear:
            return "mistral", {"sliding_window": max(windows.values())}
        return "llama", dict.fromkeys(("attention_bias", "mlp_bias"), config.add_bias_linear)
    settings: dict[str, Any] = {}
    if windows:
        settings = {
            "use_sliding_window": True,
            "sliding_window": max(windows.values()),
            "max_window_layers": min(windows),
            "layer_types": [
                "sliding_attention" if layer in windows else "full_attention"
                for layer in range(config.num_layers)
            ],
        }
    return "qwen3" if config.qk_layernorm else "qwen2", settings


def _moe(config: Any) -> tuple[str, dict[str, Any]]:
    window = max(sliding_windows(config).values(), default=None)
    settings = {"num_experts_per_tok": config.moe_router_topk, "sliding_window": window}
    if not config.qk_layernorm:
        return "mixtral", settings | {
            "num_local_experts": config.num_moe_experts,
            "intermediate_size": config.moe_ffn_hidden_size,
        }
    return "qwen3_moe", settings | {
        "num_experts": config.num_moe_experts,
        "moe_intermediate_size": config.moe_ffn_hidden_size,
        "mlp_only_layers": sorted(set(range(config.num_layers)) - expert_layers(config)),
        # A softmax over the chosen experts equals one over all experts, renormalised.
        "norm_topk_prob": not config.moe_router_pre_softmax,
        "use_sliding_window": window is not None,
    }


def expert_layers(config: Any) -> set[int]:
    if isinstance(config.moe_layer_freq, int):
        return set(range(0, config.num_layers, config.moe_layer_freq))
    return {layer for layer, has_experts in enumerate(config.moe_layer_freq) if has_experts}


def _rope_scaling(model: Any) -> dict[str, Any]:
    rotary = getattr(model, "rotary_pos_emb", None)
    if model.position_embedding_type == "yarn":
        return {
            "rope_type": "yarn",
            "factor": float(model.config.yarn_rotary_scaling_factor),
            "original_max_position_embeddings": model.config.yarn_original_max_position_embeddings,
            "beta_fast": float(model.config.yarn_beta_fast),
            "beta_slow": float(model.config.yarn_beta_slow),
            "truncate": model.config.yarn_correction_range_round_to_int,
            "attention_factor": model_frequencies(model)[1],
        }
    if factor := getattr(rotary, "seq_len_interpolation_factor", None):
        return {"rope_type": "linear", "factor": float(factor)}
    if rotary is not None and model.rotary_scaling and (factor := _llama3_factor(model)):
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": _LOW_FREQ_FACTOR,
            "high_freq_factor": _HIGH_FREQ_FACTOR,
            "original_max_position_embeddings": _ORIGINAL_LENGTH,
        }
    return {"rope_type": "default"}


def _llama3_factor(model: Any) -> float | None:
    """The model does not keep its factor, so solve for it from the lowest frequency.

    The scaling keeps a share of each frequency and divides the rest by the factor. None if it
    keeps all of every frequency.
    """
    scaled = model.rotary_pos_emb.inv_freq
    plain = model.rotary_base ** (1 / len(scaled) - 1)
    turns = _ORIGINAL_LENGTH * plain / (2 * math.pi)
    kept = max(0, (turns - _LOW_FREQ_FACTOR) / (_HIGH_FREQ_FACTOR - _LOW_FREQ_FACTOR))
    return float(f"{(1 - kept) / (scaled[-1].item() / plain - kept):.5g}") if kept < 1 else None
