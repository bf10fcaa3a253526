"""The config of the Hugging Face class that is nearest to a GPTModel.

Nothing here says that the two are equal. `hf_model` checks a derived config as it does a user's.
"""

import math
import warnings
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention

from scale_bema.engines.megatron import hf_guard
from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import tensor_shapes
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export import megatron_tokenizer
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard

# JOINED engines.megatron.hf_model:
# Checking that a GPTModel equals the Hugging Face model that it is to be exported as.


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


# JOINED engines.megatron.hf_config:
# The config of the Hugging Face class that is nearest to a GPTModel.
#
# Nothing here says that the two are equal. `hf_model` checks a derived config as it does a user's.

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


# JOINED engines.megatron.hf_args:
# The Hugging Face config of a `pretrain_gpt` run, from the `args` in its checkpoint.


class _UnvalidatedConfig(TransformerConfig):
    def __post_init__(self) -> None:
        """Megatron's own would demand the run's kernels and GPUs of this machine."""
        self.num_query_groups: int = self.num_query_groups or self.num_attention_heads
        self.moe_ffn_hidden_size: int = self.moe_ffn_hidden_size or self.ffn_hidden_size


def config_from_args(args: Namespace, iteration_folder: Path | None = None) -> Any:
    """What `hf_config="auto"` derived in the run. It needs no GPU and no process group.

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
            check_same_function(config, model)
    except (AttributeError, ImportError, UnsupportedError) as error:
        raise InputError(
            f"This Python's megatron-core cannot map the run's flags: {error}"
        ) from error
    _check_tensors(Architecture.of(config), model.config)
    return config


def _model_without_layers(args: Namespace) -> SimpleNamespace:
    """The attributes of the run's GPTModel that a derived config depends on."""
    from megatron.training.argument_utils import core_transformer_config_from_args

    for flag in ("spec", "yaml_cfg", "multi_latent_attention", "heterogeneous_layers_config_path"):
        if value := getattr(args, flag):
            raise InputError(f"The run had {flag}={value!r}, so its layers are not known ones.")
    # These files only set the rounding, and need not be on this machine.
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
    """Empty unless the tokenizer is on this machine. Nothing is downloaded."""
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
    """What a run learns from its model's tensors."""
    has_qkv_bias = config.add_bias_linear or config.add_qkv_bias
    if (wanted.qkv_bias, wanted.mlp_bias) != (has_qkv_bias, config.add_bias_linear):
        raise InputError(f"The run had biases that a {wanted.model_type} model lacks.")
    if wanted.experts and wanted.experts.layers != expert_layers(config):
        raise InputError(f"The run had dense layers, which a {wanted.model_type} model lacks.")
