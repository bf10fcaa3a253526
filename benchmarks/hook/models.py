"""The benchmarks' models. Most are only weights: an update does not care what they compute."""

import math
from types import SimpleNamespace

import torch
from torch import nn

Shapes = list[tuple[int, ...]]

_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
MODELS: dict[str, Shapes] = {
    # The tensors of SmolLM2-135M.
    "135M in 272 tensors": [(49152, 576), *[*_LAYER, (576,), (576,)] * 30, (576,)],
    # The size of rank-16 LoRA matrices on a model of width 1,024.
    "66M in 4,000 tensors": [(16, 1024)] * 4000,
}


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


class Weights(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config = config  # TRL builds its copy as `type(model)(model.config)`
        self.weights = nn.ParameterList(torch.full(shape, 0.5) for shape in config.shapes)

    @classmethod
    def of(cls, shapes: Shapes) -> "Weights":
        return cls(SimpleNamespace(shapes=shapes))

    def forward(self) -> torch.Tensor:
        """A loss that gives every weight a gradient."""
        return torch.stack([weight.sum() for weight in self.weights]).float().mean()


def llama(layers: int) -> nn.Module:
    """A real model, with SmolLM2-135M's layers and a small vocabulary."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 1024}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
    return LlamaForCausalLM(config)


def gpu_llama(tiny: bool) -> nn.Module:
    """Llama-3.2-1B's layers: all 16, or as many as train on this card. One narrow one if `tiny`."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers = (64, 1) if tiny else (2048, min(16, gpu_gib() // 4))
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        vocab_size=16 * width,
        max_position_embeddings=width,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 256),
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def gpu_gib() -> int:
    return round(torch.cuda.get_device_properties(0).total_memory / 2**30)
