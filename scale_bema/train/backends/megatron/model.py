"""Building this rank's chunks of a GPTModel that computes what a Hugging Face model does."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import nn

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_model import rotary_frequencies
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.megatron import layers
from scale_bema.train.backends.megatron.settings import MegatronSettings, uses_transformer_engine
from scale_bema.train.settings import DTYPE_NAMES, ResolvedSettings


def build_chunks(
    settings: ResolvedSettings, megatron: MegatronSettings, hf_config: Any, device: torch.device
) -> list[nn.Module]:
    """One chunk, or several under a virtual pipeline. Their matrices are all zero."""
    model, layout = Architecture.of(hf_config), settings.layout
    usable = HAVE_TE and device.type == "cuda"
    use_te = uses_transformer_engine(megatron, settings.precision, model, usable=usable)
    config = _transformer_config(settings, megatron, hf_config, use_te)
    count, stage = megatron.chunks_per_rank, parallel_state.get_pipeline_model_parallel_rank()
    chunks = []
    for index in range(count):
        vp_stage = index if count > 1 else None
        chunk = GPTModel(
            config,
            _layer_spec(config, vp_stage),
            vocab_size=megatron.padded_vocab_size(model.vocab_size),
            max_sequence_length=hf_config.max_position_embeddings,
            pre_process=stage == 0 and index == 0,
            post_process=stage == layout.pipeline - 1 and index == count - 1,
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="rope",
            rotary_base=hf_config.rope_parameters["rope_theta"],
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=vp_stage,
        ).to(device)
        _scale_rope(chunk, hf_config)
        _drop_absent_biases(chunk, model)
        if chunk.pre_process and hf_config.pad_token_id is not None:
            _freeze_pad_embedding(hf_config.pad_token_id % model.vocab_size, chunk, layout)
        chunks.append(chunk if settings.precision == "fp32" else Float16Module(config, chunk))
    return chunks


def _transformer_config(
    settings: ResolvedSettings, megatron: MegatronSettings, hf_config: Any, use_te: bool
) -> TransformerConfig:
    model, dtype = Architecture.of(hf_config), getattr(torch, DTYPE_NAMES[settings.precision])
    layout, interleaved = settings.layout, megatron.chunks_per_rank > 1
    recompute = "full" if settings.activation_checkpointing else megatron.recompute_granularity
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.intermediate_size,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=hf_config.rms_norm_eps,
        qk_layernorm=model.qk_norm,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_qkv_bias=model.qkv_bias,
        add_bias_linear=model.attention_output_bias or model.mlp_bias,
        hidden_dropout=0.0,
        attention_dropout=hf_config.attention_dropout,
        # `perform_initialization=False` would also skip the tensor-parallel attributes that the
        # gradient norm needs. Zeros are as quick, and right for the vocabulary's padding.
        init_method=nn.init.zeros_,
        output_layer_init_method=nn.init.zeros_,
        embedding_init_method=nn.init.zeros_,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=megatron.chunks_per_rank if interleaved else None,
        context_parallel_size=layout.context,
        sequence_parallel=layout.sequence_parallel,
        # Two stages that send both ways in one batch get each other's tensors mixed up on gloo.
        batch_p2p_comm=not interleaved,
        overlap_p2p_comm=interleaved,
        # Gradients are then summed over micro-batches and ranks, and never averaged.
        calculate_per_token_loss=True,
        recompute_granularity=recompute,
        recompute_method="uniform" if recompute == "full" else None,
        recompute_num_layers=1 if recompute == "full" else None,
        transformer_impl="transformer_engine" if use_te else "local",
        apply_rope_fusion=use_te,
        bias_activation_fusion=use_te,
    )


def _layer_spec(config: TransformerConfig, vp_stage: int | None) -> Any:
    qk_norm = config.qk_layernorm
    if config.transformer_impl == "transformer_engine":
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=qk_norm)
    layer = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = layers.RMSNorm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = layers.CausalAttention
    if qk_norm:
        attention.q_layernorm = attention.k_layernorm = layers.RMSNorm
    count = get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules(layer_specs=[layer] * count, layer_norm=layers.RMSNorm)


def _scale_rope(chunk: GPTModel, hf_config: Any) -> None:
    """Megatron's own llama3 scaling has Llama 3.1's constants built in."""
    if hf_config.rope_parameters["rope_type"] != "default":
        rotary = chunk.rotary_pos_emb
        rotary.inv_freq = rotary_frequencies(hf_config).to(rotary.inv_freq)


def _drop_absent_biases(chunk: GPTModel, model: Architecture) -> None:
    for layer in chunk.decoder.layers:
        if model.mlp_bias and not model.attention_output_bias:
            layer.self_attention.linear_qkv.bias = layer.self_attention.linear_proj.bias = None
        if model.attention_output_bias and not model.mlp_bias:
            layer.mlp.linear_fc1.bias = layer.mlp.linear_fc2.bias = None


def _freeze_pad_embedding(token: int, chunk: GPTModel, layout: Layout) -> None:
    """As with Transformers' `padding_idx`: no gradient, even where the token ends a chat turn."""

    def detach(module: nn.Module, args: Any, kwargs: Any, hidden: torch.Tensor) -> torch.Tensor:
        tokens = kwargs["input_ids"].T
        if layout.sequence_parallel:
            tokens = tokens.chunk(layout.tensor)[parallel_state.get_tensor_model_parallel_rank()]
        return torch.where((tokens == token)[..., None], hidden.detach(), hidden).contiguous()

    chunk.embedding.register_forward_hook(detach, with_kwargs=True)
