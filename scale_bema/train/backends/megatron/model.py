"""Building this rank's chunks of a GPTModel that matches a Hugging Face model, and loading them.

Without Transformer Engine, two layers are our own. Megatron's fallback norm refuses sequence
parallelism. Its fallback attention refuses context parallelism, and stores a score for every pair
of positions.
"""

from collections.abc import Collection, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import GenerationConfig
from transformers.utils import cached_file

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.engines.megatron.hf_config import rotary_frequencies
from scale_bema.errors import InputError
from scale_bema.export.config_files import settings_in
from scale_bema.export.weights import open_weights
from scale_bema.parallel.layout import Layout
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import Shard
from scale_bema.train.backends.megatron.settings import MegatronSettings, uses_transformer_engine
from scale_bema.train.settings import DTYPE_NAMES, ResolvedSettings

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

_SDPA_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build_chunks(
    settings: ResolvedSettings, megatron: MegatronSettings, hf_config: Any, device: torch.device
) -> list[nn.Module]:
    """One chunk, or several under a virtual pipeline. Their matrices are zero until loaded."""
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
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = RMSNorm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = CausalAttention
    if qk_norm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    count = get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules(layer_specs=[layer] * count, layer_norm=RMSNorm)


def _scale_rope(chunk: GPTModel, hf_config: Any) -> None:
    """Megatron's own llama3 scaling has Llama 3.1's constants built in."""
    if hf_config.rope_parameters["rope_type"] != "default":
        rotary = chunk.rotary_pos_emb
        rotary.inv_freq = rotary_frequencies(hf_config).to(rotary.inv_freq)


def _drop_absent_biases(chunk: GPTModel, model: Architecture) -> None:
    """Megatron has one switch for the biases of attention and the MLP, and Transformers has two."""
    for layer in chunk.decoder.layers:
        if model.mlp_bias and not model.attention_output_bias:
            layer.self_attention.linear_qkv.bias = layer.self_attention.linear_proj.bias = None
        if model.attention_output_bias and not model.mlp_bias:
            layer.mlp.linear_fc1.bias = layer.mlp.linear_fc2.bias = None


def _freeze_pad_embedding(token: int, chunk: GPTModel, layout: Layout) -> None:
    """Give the pad token's embedding no gradient, as Transformers' `padding_idx` does."""

    def detach(module: nn.Module, args: Any, kwargs: Any, hidden: torch.Tensor) -> torch.Tensor:
        tokens = kwargs["input_ids"].T
        if layout.sequence_parallel:
            tokens = tokens.chunk(layout.tensor)[parallel_state.get_tensor_model_parallel_rank()]
        return torch.where((tokens == token)[..., None], hidden.detach(), hidden).contiguous()

    chunk.embedding.register_forward_hook(detach, with_kwargs=True)


def load_pretrained(
    targets: Iterable[tuple[Shard, torch.Tensor]], source: str, *, tied: bool
) -> None:
    """Fill this rank's shards, each in its local tensor. Files that hold none are not fetched."""
    targets = list(targets)
    keys = {shard.key for shard, _ in targets}
    if tied and _EMBEDDING in keys:
        keys.add(_HEAD)  # a tied pair may be stored under either name
    tensors = open_weights(_fetch(source, keys), only=keys).tensors
    if tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])
    for shard, local in targets:
        if (stored := tensors.get(shard.key)) is None:
            raise InputError(
                f"The weights of {source} have no {shard.key}, which its config needs."
            )
        if (shape := stored.shard.shape) != shard.shape:
            raise InputError(
                f"{shard.key} has shape {shape} in {source}, whose config gives {shard.shape}."
            )
        assembly.fill(shard, shard.view(local.data), [stored])


def pretrained_generation_config(source: str) -> GenerationConfig | None:
    found = _find(source, "generation_config.json")
    return GenerationConfig.from_pretrained(Path(found).parent) if found else None


def _fetch(source: str, keys: Collection[str]) -> Path:
    """The folder of `source`, with at least the files that hold `keys`."""
    # The order in which Transformers looks, so that both engines read the same files.
    if single := _find(source, _SINGLE):
        return Path(single).parent
    if index := _find(source, _INDEX):
        files = settings_in(Path(index)).get("weight_map", {})
        for name in {files[key] for key in keys if key in files}:
            _find(source, name)
        return Path(index).parent
    raise InputError(
        f"{source} has neither {_SINGLE} nor {_INDEX}, which the Megatron engine reads."
    )


def _find(source: str, name: str) -> str | None:
    return cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        # Tells Megatron to sum the gradient over the tensor ranks, which see different positions.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class CausalAttention(nn.Module):
    """torch's fused attention. Context ranks trade positions for heads, as in DeepSpeed-Ulysses.

    Each rank then has whole examples, so `is_causal` is enough and no mask is built.
    """

    def __init__(self, config: Any, **unused: Any) -> None:
        super().__init__()
        self.config = config

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *mask: Any,
        packed_seq_params: Any = None,
        **unused: Any,
    ) -> Tensor:
        """Takes [positions, batch, heads, head_dim], without `batch` if the row is packed."""
        ranks, lengths = self.config.context_parallel_size, [len(query)]
        if packed_seq_params is not None:
            query, key, value = query[:, None], key[:, None], value[:, None]
            lengths = [length // ranks for length in packed_seq_params.lengths]
        heads = query.shape[2]
        if key.shape[2] % ranks:  # then a group of query heads may be split between ranks
            key, value = _repeat_heads(key, heads), _repeat_heads(value, heads)
        parts = (_scatter_heads(part, ranks).split(lengths, 1) for part in (query, key, value))
        # cuDNN's kernel would be planned anew for each length of an example.
        is_packed = packed_seq_params is not None
        with sdpa_kernel(_SDPA_WITHOUT_CUDNN) if is_packed else nullcontext():
            outputs = [self._attend(*example) for example in zip(*parts, strict=True)]
        return _gather_heads(torch.cat(outputs, 1))[:, :, :heads].flatten(2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One example, as [context ranks, positions, batch, heads, head_dim], right-padded."""
        ranks, heads = len(query), query.shape[3]
        query, key, value = (
            _repeat_heads(_in_order(part), heads).permute(1, 2, 0, 3)
            for part in (query, key, value)
        )
        dropout = self.config.attention_dropout if self.training else 0.0
        # Tensor ranks hold different heads, so each draws from a stream of its own.
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else nullcontext():
            output = scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=True
            )
        return _by_rank(output.permute(2, 0, 1, 3), ranks)


def _repeat_heads(part: Tensor, heads: int) -> Tensor:
    return part if part.shape[2] == heads else part.repeat_interleave(heads // part.shape[2], 2)


def _scatter_heads(part: Tensor, ranks: int) -> Tensor:
    """All context ranks' positions, for this rank's heads. Zero heads pad an uneven split."""
    if ranks == 1:
        return part[None]
    part = pad(part, (0, 0, 0, -part.shape[2] % ranks))
    return _all_to_all(part.unflatten(2, (ranks, -1)).movedim(2, 0))


def _gather_heads(part: Tensor) -> Tensor:
    return part[0] if len(part) == 1 else _all_to_all(part).movedim(0, 2).flatten(2, 3)


def _all_to_all(part: Tensor) -> Tensor:
    return tensor_parallel.all_to_all(parallel_state.get_context_parallel_group(), part)


def _in_order(part: Tensor) -> Tensor:
    """Join the context ranks' positions in the order of the sequence.

    Of 2·CP chunks, `ContextBatch` gives rank r the r-th from the start and the r-th from the end.
    """
    if len(part) == 1:
        return part[0]
    early, late = part.chunk(2, 1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)


def _by_rank(whole: Tensor, ranks: int) -> Tensor:
    """The inverse of `_in_order`."""
    if ranks == 1:
        return whole[None]
    early, late = whole.unflatten(0, (2, ranks, -1))
    return torch.cat([early, late.flip(0)], 1)
