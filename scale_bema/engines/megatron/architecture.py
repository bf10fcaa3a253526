"""What a Hugging Face config says about a model that Megatron's GPTModel can reproduce.

It imports neither torch nor Megatron, so that the trainer can check its settings quickly.
"""

from dataclasses import dataclass
from typing import Any, Self

from scale_bema.errors import InputError, UnsupportedError

DENSE_TYPES, MOE_TYPES = ("llama", "qwen2", "qwen3"), ("mixtral", "qwen3_moe")
EXPORTED_TYPES = (*DENSE_TYPES, "mistral", *MOE_TYPES)
# The other kinds of scaling depend on the sequence's length.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Experts:
    """The mixture of experts that takes the MLP's place in some layers."""

    layers: frozenset[int]
    count: int
    per_token: int
    intermediate_size: int
    renormalized: bool
    """Whether the probabilities of a token's experts are scaled to sum to 1."""


@dataclass(frozen=True)
class Architecture:
    """The sizes and options of a Llama, Mistral, Qwen2, Qwen3, Mixtral or Qwen3-MoE."""

    model_type: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    tied_embeddings: bool
    qk_norm: bool
    qkv_bias: bool
    attention_output_bias: bool
    mlp_bias: bool
    windows: dict[int, int]
    """For each layer with a sliding window, how many positions a token sees, itself included."""
    experts: Experts | None

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read a Hugging Face config, and refuse one whose model would compute something else."""
        if feature := unsupported_feature(config):
            raise UnsupportedError(f"No Megatron GPTModel can be exported as one with {feature}.")
        kind, heads = config.model_type, config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads:
            raise InputError(f"The model's {kv_heads} KV heads do not divide its {heads} heads.")
        attention_bias = kind not in ("mistral", "qwen2", "mixtral") and config.attention_bias
        return cls(
            model_type=kind,
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocab_size=config.vocab_size,
            tied_embeddings=config.tie_word_embeddings,
            qk_norm=kind in ("qwen3", "qwen3_moe"),
            qkv_bias=kind == "qwen2" or attention_bias,
            attention_output_bias=attention_bias,
            mlp_bias=kind == "llama" and config.mlp_bias,
            windows=_windows(config),
            experts=_experts(config) if kind in MOE_TYPES else None,
        )


def unsupported_feature(
    config: Any,
    model_types: tuple[str, ...] = EXPORTED_TYPES,
    rope_types: tuple[str, ...] = ROPE_TYPES,
) -> str | None:
    """The first thing in a Hugging Face config that a GPTModel cannot do, for a message."""
    if config.model_type not in model_types:
        return f"model_type={config.model_type!r}"
    if config.hidden_act not in ("silu", "swish"):
        return f"hidden_act={config.hidden_act!r}"
    if (rope_type := config.rope_parameters["rope_type"]) not in rope_types:
        return f"rope_type={rope_type!r}"
    if (fraction := config.rope_parameters.get("partial_rotary_factor", 1.0)) != 1.0:
        return f"partial_rotary_factor={fraction}"
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    return None


def _windows(config: Any) -> dict[int, int]:
    if config.model_type == "llama":
        return {}
    if config.model_type in ("mistral", *MOE_TYPES):  # one window for all layers, or none
        layers = range(config.num_hidden_layers if config.sliding_window else 0)
        return dict.fromkeys(layers, config.sliding_window)
    kinds = enumerate(config.layer_types)
    return {layer: config.sliding_window for layer, kind in kinds if kind == "sliding_attention"}


def _experts(config: Any) -> Experts:
    layers = frozenset(range(config.num_hidden_layers))
    count, per_token = config.num_experts, config.num_experts_per_tok
    if config.model_type == "mixtral":
        return Experts(layers, count, per_token, config.intermediate_size, renormalized=True)
    sparse = frozenset(n for n in layers if (n + 1) % config.decoder_sparse_step == 0)
    sparse -= set(config.mlp_only_layers)
    return Experts(sparse, count, per_token, config.moe_intermediate_size, config.norm_topk_prob)
