"""How many master weights the fullest rank holds, worked out from a model's config alone."""

from typing import Any, NamedTuple

import torch
import transformers

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.errors import InputError
from scale_bema.parallel.layout import Layout
from scale_bema.train.backends.megatron.settings import padded_vocab_size
from scale_bema.train.settings import RunConfig

MAX_LAYERS = 1000


class Share(NamedTuple):
    """Counts of trained elements."""

    whole: int
    fullest: int


def share_of(config: RunConfig, layout: Layout, model_config: Any) -> Share:
    model = _without_weights(model_config)
    whole = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if config.engine == "megatron":
        return Share(whole, _megatron(config, layout, Architecture.of(model_config)))
    return Share(whole, _deepspeed(config, layout, model))


def _without_weights(model_config: Any) -> torch.nn.Module:
    layers = getattr(model_config.get_text_config(), "num_hidden_layers", 0)
    if layers > MAX_LAYERS:
        raise InputError(f"The model has {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                model_config, trust_remote_code=False
            )
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"No model can be built from this config: {reason}") from error


def _deepspeed(config: RunConfig, layout: Layout, model: Any) -> int:
    # AutoTP splits the linear layers, except an output layer that is tied to the embedding.
    split = {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Linear)}
    split.discard(id(model.get_input_embeddings().weight))
    sizes = [
        _part(parameter.numel(), layout.tensor if id(parameter) in split else 1)
        for parameter in model.parameters()
        if parameter.requires_grad
    ]
    if config.zero_stage == 3:  # pads each parameter, where stages 1 and 2 pad a flat group
        return sum(_part(size, layout.data) for size in sizes)
    return _part(sum(sizes), layout.data if config.zero_stage else 1)


def _megatron(config: RunConfig, layout: Layout, model: Architecture) -> int:
    hidden, columns = model.hidden_size, model.intermediate_size
    queries, qkv = model.heads * model.head_dim, (model.heads + 2 * model.kv_heads) * model.head_dim
    split = hidden * (qkv + queries + 3 * columns)
    split += model.qkv_bias * qkv + model.mlp_bias * 2 * columns
    repeated = hidden * (2 + model.attention_output_bias + model.mlp_bias)
    repeated += model.qk_norm * 2 * model.head_dim
    layers = model.layers // layout.pipeline * (split // layout.tensor + repeated)
    # The last stage is the fullest. It has the final norm, and its own copy of a tied embedding.
    tables = 2 if layout.pipeline == 1 and not model.tied_embeddings else 1
    table = padded_vocab_size(config, model.vocab_size) // layout.tensor * hidden
    sharers = layout.data * layout.context if config.use_distributed_optimizer else 1
    return _part(layers + tables * table + hidden, sharers)


def _part(elements: int, ranks: int) -> int:
    return -(-elements // ranks)
