"""Shards of a GPTModel under the names and shapes of the Hugging Face model that it equals.

Megatron fuses matrices by stacking their rows, so any part of a fused matrix is a few row ranges
of Hugging Face tensors. Only the description changes: no value moves.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.errors import InputError
from scale_bema.sharding.shard import Shape, Shard

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)(weight|bias)")
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_INSIDE_LAYERS = {
    "self_attention.linear_qkv.layer_norm_": ["input_layernorm"],
    "self_attention.linear_qkv.": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.q_layernorm.": ["self_attn.q_norm"],
    "self_attention.k_layernorm.": ["self_attn.k_norm"],
    "self_attention.linear_proj.": ["self_attn.o_proj"],
    "mlp.linear_fc1.layer_norm_": ["post_attention_layernorm"],
    "mlp.linear_fc1.": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2.": ["mlp.down_proj"],
}


class _RowRange(NamedTuple):
    """Consecutive rows of a Hugging Face tensor."""

    key: str
    first: int
    rows: int


class HuggingFaceNames:
    def __init__(self, model: Architecture) -> None:
        self.shapes = tensor_shapes(model)
        self._kv_heads = model.kv_heads

    def __call__(self, shards: Iterable[Shard]) -> list[Shard]:
        """`shards` under Hugging Face's names, without the rows that pad the vocabulary."""
        return [renamed for shard in shards for renamed in self._rename(shard)]

    def _rename(self, shard: Shard) -> Iterable[Shard]:
        top, bottom = shard.offset[0], shard.offset[0] + shard.size[0]
        position = 0
        for run in self._row_ranges(shard):
            low, high = max(top, position), min(bottom, position + run.rows)
            if low < high:
                yield replace(
                    shard,
                    key=run.key,
                    shape=self.shapes[run.key],
                    offset=(run.first + low - position, *shard.offset[1:]),
                    size=(high - low, *shard.size[1:]),
                    start=shard.start + (low - top) * math.prod(shard.size[1:]),
                    padded=False,
                )
            position += run.rows

    def _row_ranges(self, shard: Shard) -> list[_RowRange]:
        """The Hugging Face rows that are stacked in the whole Megatron tensor, in order."""
        keys = _hf_keys(shard.key)
        if not keys or not all(key in self.shapes for key in keys):
            raise InputError(f"The Hugging Face config describes a model without {shard.key}.")
        rows = [self.shapes[key][0] for key in keys]
        expected = (sum(rows), *self.shapes[keys[0]][1:])
        padding = shard.shape[0] - expected[0]
        if shard.shape[1:] != expected[1:] or padding < 0 or (padding and not shard.padded):
            raise InputError(
                f"{shard.key} has shape {shard.shape}, and the Hugging Face config describes a "
                f"model in which it would have {expected}."
            )
        # Each KV head's queries, key and value stay together, so that a tensor rank has all three.
        groups = self._kv_heads if len(keys) == 3 else 1
        return [
            _RowRange(key, group * count // groups, count // groups)
            for group in range(groups)
            for key, count in zip(keys, rows, strict=True)
        ]


def _hf_keys(key: str) -> list[str]:
    if match := _LAYER.fullmatch(key):
        layer, module, kind = match.groups()
        return [f"model.layers.{layer}.{part}.{kind}" for part in _INSIDE_LAYERS.get(module, [])]
    return [_OUTSIDE_LAYERS[key]] if key in _OUTSIDE_LAYERS else []


def tensor_shapes(model: Architecture) -> dict[str, Shape]:
    """Every tensor in the Hugging Face model's files."""
    hidden, inner = model.hidden_size, model.intermediate_size
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    linears = [
        ("self_attn.q_proj", (queries, hidden), model.qkv_bias),
        ("self_attn.k_proj", (keys, hidden), model.qkv_bias),
        ("self_attn.v_proj", (keys, hidden), model.qkv_bias),
        ("self_attn.o_proj", (hidden, queries), model.attention_output_bias),
        ("mlp.gate_proj", (inner, hidden), model.mlp_bias),
        ("mlp.up_proj", (inner, hidden), model.mlp_bias),
        ("mlp.down_proj", (hidden, inner), model.mlp_bias),
    ]
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if model.qk_norm:
        norms |= {"self_attn.q_norm": model.head_dim, "self_attn.k_norm": model.head_dim}
    layer: dict[str, Shape] = {f"{name}.weight": (size,) for name, size in norms.items()}
    layer |= {f"{name}.weight": shape for name, shape, _ in linears}
    layer |= {f"{name}.bias": shape[:1] for name, shape, has_bias in linears if has_bias}
    shapes = {f"model.layers.{n}.{key}": layer[key] for n in range(model.layers) for key in layer}
    shapes["model.embed_tokens.weight"] = (model.vocab_size, hidden)
    shapes["model.norm.weight"] = (hidden,)
    if not model.tied_embeddings:
        shapes["lm_head.weight"] = (model.vocab_size, hidden)
    return shapes
