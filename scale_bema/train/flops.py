"""The FLOPs that a step needs, counted from the model's own layers.

Only matmuls count, at two FLOPs for each multiply-add. Avoidable work is left out: padding,
recomputation, masked attention scores, and logits where there is no loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch import nn
from transformers.pytorch_utils import Conv1D

_TOP_K_NAMES = ("num_experts_per_tok", "moe_top_k", "moe_topk", "top_k_experts")


def causal_pairs(length: np.ndarray, window: int | None = None) -> np.ndarray:
    """The query-key pairs that attention scores, if a query sees the last `window` tokens."""
    width = np.minimum(length, window) if window else length
    return width * (width + 1) // 2 + (length - width) * width


def chunked_pairs(length: np.ndarray, size: int) -> np.ndarray:
    return length // size * (size * (size + 1) // 2) + causal_pairs(length % size)


@dataclass(frozen=True)
class Flops:
    """Each figure is for the forward and the backward pass together."""

    per_token: int
    per_loss_token: int
    per_pair: dict[str, int]
    """For one query-key pair, summed over the attention layers of each kind."""
    pairs: dict[str, Callable[[np.ndarray], np.ndarray]]
    """For each kind of attention, the query-key pairs of examples with the given lengths."""

    @classmethod
    def of(cls, model: Any) -> Self:
        """`model` is a whole Hugging Face causal LM, which may be on the meta device."""
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        decoder = model.get_decoder()
        per_token = sum(_own_flops(m, config) for m in decoder.modules() if m is not head)
        per_pair: dict[str, int] = {}
        for index, layer in enumerate(filter(_is_attention, decoder.modules())):
            kind = _attention_kind(getattr(layer, "layer_idx", index), config)
            per_pair[kind] = per_pair.get(kind, 0) + _attention_flops(layer, config)
        pairs = {kind: _pairs(kind, config) for kind in per_pair}
        return cls(per_token, _matmul_flops(head.weight), per_pair, pairs)

    def step(self, lengths: ArrayLike, loss_positions: int) -> int:
        """The FLOPs of a step on examples of `lengths`, where `loss_positions` have a loss."""
        lengths = np.asarray(lengths)
        attention = sum(n * int(self.pairs[k](lengths).sum()) for k, n in self.per_pair.items())
        return (
            self.per_token * int(lengths.sum()) + self.per_loss_token * loss_positions + attention
        )


def _matmul_flops(weight: nn.Parameter) -> int:
    """The forward matmul, the input's gradient and, unless it is frozen, the weight's gradient."""
    return 2 * weight.numel() * (3 if weight.requires_grad else 2)


def _own_flops(module: nn.Module, config: Any) -> int:
    """The module's FLOPs for one token, without its children's."""
    name, own = type(module).__name__, [*module.named_parameters(recurse=False)]
    if name.endswith("Experts"):  # stacked matrices, of which a token passes through a few
        top_k = next(filter(None, (getattr(config, key, None) for key in _TOP_K_NAMES)), 1)
        return sum(_matmul_flops(p) // len(p) * top_k for _, p in own if p.ndim == 3)
    if isinstance(module, nn.Linear | Conv1D) or name.endswith(("Router", "Gate", "Gating")):
        return sum(_matmul_flops(p) for key, p in own if key == "weight")
    return 0


def _is_attention(module: nn.Module) -> bool:
    """An innermost attention module, other than linear attention, which scores no pairs."""
    inner = [m for m in module.modules() if type(m).__name__.endswith(("Attention", "MLA"))]
    is_linear = any(word in type(module).__name__ for word in ("Linear", "Lightning"))
    return inner == [module] and not is_linear


def _attention_kind(index: int | None, config: Any) -> str:
    if (kinds := getattr(config, "layer_types", None)) and index is not None:
        return kinds[index]
    return "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"


def _pairs(kind: str, config: Any) -> Callable[[np.ndarray], np.ndarray]:
    if "chunked" in kind:
        return partial(chunked_pairs, size=config.attention_chunk_size)
    return partial(causal_pairs, window=config.sliding_window if "sliding" in kind else None)


def _attention_flops(layer: nn.Module, config: Any) -> int:
    """The FLOPs of one query-key pair: each head's QK and AV products, and their gradients."""
    heads = config.num_attention_heads
    size = getattr(layer, "head_dim", None) or config.hidden_size // heads
    return 6 * heads * (getattr(layer, "qk_head_dim", size) + getattr(layer, "v_head_dim", size))
