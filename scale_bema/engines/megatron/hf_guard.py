"""Checking that a GPTModel computes the same function as the Hugging Face model of its export.

What a Hugging Face config can express is compared with the model. For the rest, Megatron has
hundreds of settings and gains more with each release. Many change the logits and no tensor's shape.
So the lists below name what is safe, and an addition to Megatron is refused by default.
"""

import dataclasses
import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from megatron.core import ModelParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.utils import is_layer_window_attention
from torch import nn

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_names import tensor_shapes
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard

# Patterns for the fields of `TransformerConfig` that may have any value, by the reason why.
_ANY_VALUE = {
    "compared with the Hugging Face config, or with its tensors' shapes": """
        num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
        normalization layernorm_epsilon activation_func gated_linear_unit add_bias_linear
        add_qkv_bias qk_layernorm window_size window_attn_skip_freq softmax_scale num_moe_experts
        moe_layer_freq moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax""",
    "initialisation, noise, losses and logging, which act in training only": """
        *init_method* init_model_with_meta_device *_dropout moe_input_jitter_eps moe_aux_loss_coeff
        moe_z_loss_coeff calculate_per_token_loss qk_clip* moe_router_skip_muon test_mode
        log_max_attention_logit moe_per_layer_logging config_logger_dir inference_*""",
    "rounding": """
        fp8* fp4* *_in_bf16 first_last_layers_bf16 tp_only_amax_red quant_recipe *kitchen*
        fp32_residual_connection attention_softmax_in_fp32 apply_query_key_layer_scaling
        disable_bf16_reduced_precision_matmul activation_func_fp8_input_store moe_router_dtype
        moe_router_padding_for_* moe_*wd_dtype cross_entropy_mxfp8_grad batch_invariant_*
        moe_ep_invariant_combine""",
    "kernels": """
        transformer_impl attention_backend flash_* *_fusion fused_* persist_layer_norm
        memory_efficient_layer_norm use_te_activation_func use_transformer_engine_op_fuser
        moe_grouped_gemm moe_use_grouped_tensor *cuda_graph* disable_parameter_transpose_cache""",
    "layout, communication and memory": """
        num_layers_in_*_pipeline_stage pipeline_model_parallel_layout account_for_*_pipeline_split
        cp_comm_type attention_cp_layout *recompute* distribute_saved_activations *offload*
        moe_paged_stash* mlp_chunks_for_* clone_scatter_output_in_embedding symmetric_ar_type
        nccl_all_reduce_for_prefill high_priority_a2a_comm_stream hetereogenous_dist_checkpoint
        moe_token_dispatcher_type moe_flex_dispatcher_* moe_*deepep* moe_*hybridep* moe_ncclep_*""",
    "details of features whose own switch must keep its default": """
        mtp_loss_scaling_factor dsa_* csa_* gdn_* gdp_* mamba_* use_mamba_mem_eff_path mhc_*
        linear_attention_freq linear_conv_* linear_*_head* linear_cp_* hash_moe_vocab_size
        moe_router_bias_update_rate moe_token_drop_policy""",
}
_PATTERNS = " ".join(_ANY_VALUE.values()).split()
# Values that leave the logits as the default does. A list is checked entry by entry.
_SOME_VALUES: dict[str, tuple[Any, ...]] = {
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "moe_router_topk_scaling_factor": (1.0,),
    "mtp_num_layers": (0,),
}

# By package, the classes that Megatron's own GPT specs are made of.
_LAYERS = {
    "torch": "Module ModuleList Dropout Identity RMSNorm",
    "megatron": """
        GPTModel LanguageModelEmbedding VocabParallelEmbedding RotaryEmbedding YarnRotaryEmbedding
        TransformerBlock TransformerLayer MoETransformerLayer SelfAttention DotProductAttention
        FusedScaleMaskSoftmax ColumnParallelLinear RowParallelLinear IdentityOp IdentityFuncOp MLP
        MoELayer TopKRouter SequentialMLP TEGroupedMLP CudaGraphManager""",
}
_TRANSFORMER_ENGINE = ("transformer_engine.", "megatron.core.extensions.transformer_engine")


# What no Hugging Face config expresses


def check_class(model: nn.Module) -> None:
    if not isinstance(model, GPTModel):
        raise InputError(f"The model is a {type(model).__name__}, and not a GPTModel.")


def check_settings(config: Any) -> None:
    """Raise unless every field has its default, is harmless, or is compared with the config."""
    parallelism = {field.name for field in dataclasses.fields(ModelParallelConfig)}
    unknown = [
        f"{field.name}={getattr(config, field.name)!r}"
        for field in dataclasses.fields(TransformerConfig)
        if field.name not in parallelism and not _is_known_value(field, getattr(config, field.name))
    ]
    if unknown:
        raise InputError(
            f"The Megatron model has {', '.join(unknown)}, which no Hugging Face config is known "
            f"to express."
        )


def _is_known_value(field: dataclasses.Field[Any], value: Any) -> bool:
    factory = field.default_factory
    if value == (field.default if factory is dataclasses.MISSING else factory()):
        return True
    if field.name in _SOME_VALUES:
        values = value if isinstance(value, list) else [value]
        return all(each in _SOME_VALUES[field.name] for each in values)
    return any(fnmatchcase(field.name, pattern) for pattern in _PATTERNS)


def check_layers(model: nn.Module) -> None:
    """Raise at a layer of a custom spec or class, which may compute anything with its weights."""
    for name, layer in model.named_modules():
        if not _is_known_class(type(layer)):
            raise InputError(
                f"{name or 'The model'} is a {type(layer).__name__}, which is not known to compute "
                f"what the Hugging Face class does."
            )
        if isinstance(layer, SelfAttention) and "causal" not in layer.attn_mask_type.name:
            raise InputError(f"{name} has {layer.attn_mask_type}, and not a causal mask.")


def _is_known_class(kind: type) -> bool:
    names = _LAYERS.get(kind.__module__.partition(".")[0], "").split()
    if kind.__name__ in names or kind.__module__.startswith(_TRANSFORMER_ENGINE):
        return True
    # A subclass with nothing but a constructor computes what its base does.
    has_methods = any(callable(value) for name, value in vars(kind).items() if name != "__init__")
    return not has_methods and all(map(_is_known_class, kind.__bases__))


# What the config has to match


def check_same_function(hf_config: Any, model: Any) -> None:
    """Refuse a GPTModel that differs from the config in a way that no tensor's shape shows."""
    for name, expected, actual in _compared_settings(hf_config, model):
        if actual != expected:
            raise InputError(
                f"The Megatron model has {name}={actual!r}, and the Hugging Face config describes "
                f"one with {expected!r}."
            )
    frequencies, scale = model_frequencies(model)
    expected, expected_scale = config_frequencies(hf_config)
    same = frequencies.shape == expected.shape and frequencies.allclose(expected, rtol=1e-4, atol=0)
    if not same or not math.isclose(scale, expected_scale, rel_tol=1e-6):
        raise InputError(
            f"The Megatron model scales its rotary frequencies otherwise than the Hugging Face "
            f"config, which has {hf_config.rope_parameters}."
        )


def _compared_settings(hf_config: Any, model: Any) -> list[tuple[str, Any, Any]]:
    """For each setting: Megatron's name, the value that the config implies, and the model's."""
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


def check_complete(hf_config: Any, shards: Iterable[Shard]) -> None:
    """Refuse a GPTModel that would leave a tensor of the export empty. A collective."""
    shapes = tensor_shapes(Architecture.of(hf_config))
    mine = dict.fromkeys(shapes, 0)
    for shard in shards:
        mine[shard.key] += shard.numel * shard.owned
    # Each element has one owner, so the ranks' counts add up to the whole tensor.
    counts = ranks.all_reduce_sum([*mine.values()])
    for (key, shape), count in zip(shapes.items(), counts, strict=True):
        if count != math.prod(shape):
            raise InputError(
                f"The Hugging Face config describes a model with {key} of shape {shape}, and the "
                f"Megatron model has {int(count)} elements for it."
            )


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


def config_frequencies(hf_config: Any) -> tuple[torch.Tensor, float]:
    """Like `model_frequencies`, for the model of a Hugging Face config."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow, and seldom needed

    if (kind := hf_config.rope_parameters["rope_type"]) != "default":
        return ROPE_INIT_FUNCTIONS[kind](hf_config)
    width = Architecture.of(hf_config).head_dim
    return hf_config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width), 1.0
