"""What a Hugging Face config says about a model that Megatron's GPTModel can reproduce."""

from dataclasses import dataclass
from typing import Any, Self

from scale_bema.errors import InputError, UnsupportedError

MODEL_TYPES = ("llama", "qwen2", "qwen3")
# These change the frequencies only. The others also rescale attention, or depend on the length.
ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Architecture:
    """The sizes and options of a dense Llama, Qwen2 or Qwen3."""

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

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read a Hugging Face config, and refuse one whose model would compute something else."""
        if feature := _unsupported_feature(config):
            raise UnsupportedError(
                f"The Megatron engine cannot run a model with {feature}. It runs dense "
                f"{', '.join(MODEL_TYPES)} models; `--engine deepspeed` runs any causal LM."
            )
        kind, heads = config.model_type, config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads:
            raise InputError(f"The model's {kv_heads} KV heads do not divide its {heads} heads.")
        attention_bias = kind != "qwen2" and config.attention_bias
        return cls(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocab_size=config.vocab_size,
            tied_embeddings=config.tie_word_embeddings,
            qk_norm=kind == "qwen3",
            qkv_bias=kind == "qwen2" or attention_bias,
            attention_output_bias=attention_bias,
            mlp_bias=kind == "llama" and config.mlp_bias,
        )


def _unsupported_feature(config: Any) -> str | None:
    if config.model_type not in MODEL_TYPES:
        return f"model_type={config.model_type!r}"
    if config.hidden_act not in ("silu", "swish"):
        return f"hidden_act={config.hidden_act!r}"
    if (rope_type := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        return f"rope_type={rope_type!r}"
    if (fraction := config.rope_parameters.get("partial_rotary_factor", 1.0)) != 1.0:
        return f"partial_rotary_factor={fraction}"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "sliding-window attention"
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    return None
