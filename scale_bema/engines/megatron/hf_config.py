"""Deriving the config of the nearest Hugging Face class, from a GPTModel or from a run's flags.

The nearest class may still compute something else. `hf_guard` checks a derived config as it does
one that the user gives.
"""

import math
import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer import TransformerConfig

from scale_bema.engines.megatron import hf_guard
from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export import megatron_tokenizer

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


@dataclass
class HuggingFaceModel:
    """Stands in for a Transformers model in an export, which reads only these attributes."""

    config: Any
    generation_config: Any = None
    main_input_name: str = "input_ids"


def rotary_frequencies(hf_config: Any) -> torch.Tensor:
    """The `inv_freq` for a GPTModel that is built from a Hugging Face config."""
    return hf_guard.config_frequencies(hf_config)[0]


def nearest_config(model: Any, overrides: Mapping[str, Any]) -> Any:
    """`overrides` are settings that a GPTModel does not know, such as the unpadded vocabulary."""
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
    """The model type and its own settings. Qwen3 has QK norms, and Qwen2 biases on QKV alone."""
    windows = hf_guard.sliding_windows(config)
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
    """Like `_dense`, for a model with experts. Qwen3-MoE has QK norms, and Mixtral has none."""
    window = max(hf_guard.sliding_windows(config).values(), default=None)
    settings = {"num_experts_per_tok": config.moe_router_topk, "sliding_window": window}
    if not config.qk_layernorm:
        return "mixtral", settings | {
            "num_local_experts": config.num_moe_experts,
            "intermediate_size": config.moe_ffn_hidden_size,
        }
    return "qwen3_moe", settings | {
        "num_experts": config.num_moe_experts,
        "moe_intermediate_size": config.moe_ffn_hidden_size,
        "mlp_only_layers": sorted(set(range(config.num_layers)) - _expert_layers(config)),
        # A softmax over the chosen experts equals one over all experts, renormalised.
        "norm_topk_prob": not config.moe_router_pre_softmax,
        "use_sliding_window": window is not None,
    }


def _expert_layers(config: Any) -> set[int]:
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
            "attention_factor": hf_guard.model_frequencies(model)[1],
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


def config_from_args(args: Namespace, iteration_folder: Path | None = None) -> Any:
    """What `hf_config="auto"` derives, from a checkpoint's `args`. Needs no GPU or process group.

    Without a tokenizer in `iteration_folder` or where the run had it, the config has the padded
    vocabulary and no token ids. Raises `InputError` if no class fits.
    """
    try:
        # The rotary modules put their tables on the current GPU, and YaRN caches a long one.
        with (
            mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
            mock.patch.object(YarnRotaryEmbedding, "_set_cos_sin_cache"),
            warnings.catch_warnings(action="ignore"),  # of missing kernels and process groups
        ):
            model = _model_without_layers(args)
            config = nearest_config(model, _vocabulary(args, iteration_folder))
            hf_guard.check_same_function(config, model)
    except (AttributeError, ImportError, UnsupportedError) as error:
        raise InputError(
            f"This Python's megatron-core cannot map the run's flags: {error}"
        ) from error
    _check_tensors(Architecture.of(config), model.config)
    return config


class _UnvalidatedConfig(TransformerConfig):
    def __post_init__(self) -> None:
        """Skip Megatron's validation, which needs the run's kernels and GPUs on this machine."""
        self.num_query_groups: int = self.num_query_groups or self.num_attention_heads
        self.moe_ffn_hidden_size: int = self.moe_ffn_hidden_size or self.ffn_hidden_size


def _model_without_layers(args: Namespace) -> SimpleNamespace:
    """The attributes of the run's GPTModel that a derived config depends on."""
    from megatron.training.argument_utils import core_transformer_config_from_args

    for flag in ("spec", "yaml_cfg", "multi_latent_attention", "heterogeneous_layers_config_path"):
        if value := getattr(args, flag):
            raise InputError(f"The run had {flag}={value!r}, so its layers are not known ones.")
    # These files only choose numeric precisions, and need not be on this machine.
    recipes = dict.fromkeys(("te_precision_config_file", "kitchen_config_file"))
    config = core_transformer_config_from_args(
        Namespace(**vars(args) | recipes), _UnvalidatedConfig
    )
    hf_guard.check_settings(config)
    return SimpleNamespace(
        config=config,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rotary_scaling=args.use_rope_scaling,
        rotary_pos_emb=_rotary_of_args(args, config),
    )


def _rotary_of_args(args: Namespace, config: Any) -> Any:
    common = {"rotary_percent": args.rotary_percent, "rotary_base": args.rotary_base}
    if args.position_embedding_type == "yarn":
        names = [name for name in vars(config) if name.startswith("yarn_")]
        yarn = {name.removeprefix("yarn_"): getattr(config, name) for name in names}
        factor = yarn.pop("rotary_scaling_factor")
        return YarnRotaryEmbedding(config.kv_channels, scaling_factor=factor, **yarn, **common)
    return RotaryEmbedding(
        config.kv_channels,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        **common,
    )


def _vocabulary(args: Namespace, iteration_folder: Path | None) -> dict[str, int]:
    """Vocabulary size and token ids, if the tokenizer is on this machine. Nothing is downloaded."""
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

    found = None
    if args.tokenizer_type != "NullTokenizer":
        found = megatron_tokenizer.find(args, iteration_folder)
        if found is None:
            return {}
    local = {"tokenizer_model": found and str(found), "trust_remote_code": False}
    try:
        return megatron_tokenizer.vocabulary(build_tokenizer(Namespace(**vars(args) | local)))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot load the run's tokenizer from {found}: {error}") from error


def _check_tensors(wanted: Architecture, config: Any) -> None:
    """Check the biases and dense layers, which a running job would see in its model's tensors."""
    has_qkv_bias = config.add_bias_linear or config.add_qkv_bias
    if (wanted.qkv_bias, wanted.mlp_bias) != (has_qkv_bias, config.add_bias_linear):
        raise InputError(f"The run had biases that a {wanted.model_type} model lacks.")
    if wanted.experts and wanted.experts.layers != _expert_layers(config):
        raise InputError(f"The run had dense layers, which a {wanted.model_type} model lacks.")
