"""Refusing, for a Hugging Face export, any setting or layer whose effect is not known.

Megatron has hundreds of settings and gains more with each release. Many change the logits and no
tensor's shape. So these lists name what is safe, and an addition to Megatron is refused by default.
"""

import dataclasses
from fnmatch import fnmatchcase
from typing import Any

from megatron.core import ModelParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import nn

from scale_bema.errors import InputError

# Patterns for the fields of `TransformerConfig` that may have any value.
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
# Values that do as little as the default. A list in the config is checked entry by entry.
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


def check_class(model: nn.Module) -> None:
    if not isinstance(model, GPTModel):
        raise InputError(f"The model is a {type(model).__name__}, and not a GPTModel.")


def check_settings(config: Any) -> None:
    """Raise unless every field has its default, is known to be harmless, or is mapped."""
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
