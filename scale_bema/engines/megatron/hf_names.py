"""Shards of a GPTModel under the names and shapes of the Hugging Face model that it equals.

Megatron fuses matrices by stacking their rows, and stacks experts along a new first dimension. So
any part of its tensors is a few row ranges of Hugging Face tensors. Only the description changes:
no value moves.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from scale_bema.engines.megatron.architecture import Architecture
from scale_bema.errors import InputError
from scale_bema.sharding.shard import LazyShard, Region, Shape, Shard

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)(weight|bias)")
_EXPERTS = "mlp.experts.experts."
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
# A norm has two names, because Transformer Engine fuses it into the next matrix where it can.
_INSIDE_LAYERS = {
    "input_layernorm.": ["input_layernorm"],
    "self_attention.linear_qkv.layer_norm_": ["input_layernorm"],
    "self_attention.linear_qkv.": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.q_layernorm.": ["self_attn.q_norm"],
    "self_attention.k_layernorm.": ["self_attn.k_norm"],
    "self_attention.linear_proj.": ["self_attn.o_proj"],
    "pre_mlp_layernorm.": ["post_attention_layernorm"],
    "mlp.linear_fc1.layer_norm_": ["post_attention_layernorm"],
    "mlp.linear_fc1.": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2.": ["mlp.down_proj"],
}
# The router, and an expert's gate, up and down matrices, as published files name them.
_MOE_NAMES = {
    "mixtral": (
        "block_sparse_moe.gate",
        *(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2")),
    ),
    "qwen3_moe": (
        "mlp.gate",
        *(f"mlp.experts.{{}}.{name}" for name in ("gate_proj", "up_proj", "down_proj")),
    ),
}


class _RowRange(NamedTuple):
    """Consecutive rows of a Hugging Face tensor."""

    key: str
    first: int
    rows: int


class HuggingFaceNames:
    """Renames the shards of one architecture, and refuses those that it does not have."""

    def __init__(self, model: Architecture) -> None:
        self.shapes = tensor_shapes(model)
        self._kv_heads, self._inside_layers = model.kv_heads, dict(_INSIDE_LAYERS)
        if model.experts:
            router, gate, up, down = _MOE_NAMES[model.model_type]
            self._inside_layers |= {
                "mlp.router.": [router],
                f"{_EXPERTS}linear_fc1.": [gate, up],
                f"{_EXPERTS}linear_fc2.": [down],
            }

    def __call__(self, shards: Iterable[Shard]) -> list[Shard]:
        """`shards` under Hugging Face's names, without the rows that pad the vocabulary."""
        return [renamed for shard in shards for renamed, _ in self._rename(shard)]

    def lazy(self, pieces: Iterable[LazyShard]) -> list[LazyShard]:
        """Like `__call__`, for shards with their values."""
        return [
            piece._replace(shard=renamed, read=partial(_read_rows, piece, renamed, corner))
            for piece in pieces
            for renamed, corner in self._rename(piece.shard)
        ]

    def sources(self, whole: Shard) -> list[tuple[Shard, Shard]]:
        """The boxes of a whole Megatron tensor, each with the Hugging Face rows that it holds."""
        pairs = []
        for rows, (*expert, first) in self._rename(whole):
            offset, size = (*expert, first, *rows.offset[1:]), (1,) * len(expert) + rows.size
            pairs.append((replace(whole, offset=offset, size=size), rows))
        return pairs

    def _rename(self, shard: Shard) -> Iterator[tuple[Shard, Shape]]:
        """Each renamed part, with where it starts in `shard`'s box: (row,) or (expert, row)."""
        if _EXPERTS not in shard.key:
            yield from ((part, (row,)) for part, row in self._split_rows(shard))
            return
        matrix = replace(shard, shape=shard.shape[1:], offset=shard.offset[1:], size=shard.size[1:])
        for index in range(shard.size[0]):
            one = replace(matrix, start=shard.start + index * matrix.numel)
            for part, row in self._split_rows(one, shard.offset[0] + index):
                yield part, (index, row)

    def _split_rows(self, shard: Shard, expert: int | None = None) -> Iterator[tuple[Shard, int]]:
        """The Hugging Face parts of a shard of one matrix, each with its first row in the shard."""
        top, bottom = shard.offset[0], shard.offset[0] + shard.size[0]
        position = 0  # where the next range starts in the whole Megatron matrix
        for run in self._row_ranges(shard, expert):
            low, high = max(top, position), min(bottom, position + run.rows)
            if low < high:
                part = replace(
                    shard,
                    key=run.key,
                    shape=self.shapes[run.key],
                    offset=(run.first + low - position, *shard.offset[1:]),
                    size=(high - low, *shard.size[1:]),
                    start=shard.start + (low - top) * math.prod(shard.size[1:]),
                    padded=False,
                )
                yield part, low - top
            position += run.rows

    def _row_ranges(self, shard: Shard, expert: int | None) -> list[_RowRange]:
        """The Hugging Face rows that are stacked in the whole Megatron matrix, in order."""
        keys = [key.format(expert) for key in self._hf_keys(shard.key)]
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

    def _hf_keys(self, key: str) -> list[str]:
        if match := _LAYER.fullmatch(key):
            layer, module, kind = match.groups()
            parts = self._inside_layers.get(module, [])
            return [f"model.layers.{layer}.{part}.{kind}" for part in parts]
        return [_OUTSIDE_LAYERS[key]] if key in _OUTSIDE_LAYERS else []


def _read_rows(source: LazyShard, part: Shard, corner: Shape, region: Region) -> torch.Tensor:
    """A `region` of the renamed `part`, which starts at `corner` in the box of `source`."""
    *expert, first = corner
    top, bottom, _ = region[0].indices(part.size[0])
    box = (*(slice(n, n + 1) for n in expert), slice(first + top, first + bottom), *region[1:])
    return source.read(box)[0] if expert else source.read(box)


def tensor_shapes(model: Architecture) -> dict[str, Shape]:
    """Every tensor in the Hugging Face model's files."""
    shapes = {
        f"model.layers.{layer}.{key}": shape
        for layer in range(model.layers)
        for key, shape in _layer_shapes(model, layer).items()
    }
    shapes["model.embed_tokens.weight"] = (model.vocab_size, model.hidden_size)
    shapes["model.norm.weight"] = (model.hidden_size,)
    if not model.tied_embeddings:
        shapes["lm_head.weight"] = (model.vocab_size, model.hidden_size)
    return shapes


def _layer_shapes(model: Architecture, layer: int) -> dict[str, Shape]:
    hidden, experts = model.hidden_size, model.experts
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    linears = [
        ("self_attn.q_proj", (queries, hidden), model.qkv_bias),
        ("self_attn.k_proj", (keys, hidden), model.qkv_bias),
        ("self_attn.v_proj", (keys, hidden), model.qkv_bias),
        ("self_attn.o_proj", (hidden, queries), model.attention_output_bias),
    ]
    if experts and layer in experts.layers:
        router, *matrices = _MOE_NAMES[model.model_type]
        linears.append((router, (experts.count, hidden), False))
        mlps = [[name.format(expert) for name in matrices] for expert in range(experts.count)]
        inner = experts.intermediate_size
    else:
        mlps, inner = [["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]], model.intermediate_size
    for gate, up, down in mlps:
        linears += [(name, (inner, hidden), model.mlp_bias) for name in (gate, up)]
        linears.append((down, (hidden, inner), model.mlp_bias))
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if model.qk_norm:
        norms |= {"self_attn.q_norm": model.head_dim, "self_attn.k_norm": model.head_dim}
    shapes: dict[str, Shape] = {f"{name}.weight": (size,) for name, size in norms.items()}
    shapes |= {f"{name}.weight": shape for name, shape, _ in linears}
    return shapes | {f"{name}.bias": shape[:1] for name, shape, has_bias in linears if has_bias}
