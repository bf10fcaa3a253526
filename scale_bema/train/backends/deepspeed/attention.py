"""Transformers' attention over a packed row, without work across its examples."""

import sys
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from scale_bema.batches import PackedBatch


def packed_arguments(row: PackedBatch) -> dict[str, Any]:
    """What Transformers' own padding-free collator gives a model. `row` is on the CPU."""
    longest = int(row.cu_seqlens.diff().max())
    return {
        "position_ids": row.position_ids,
        "cu_seq_lens_q": row.cu_seqlens,
        "cu_seq_lens_k": row.cu_seqlens,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def attend_per_example(model: Any, device: torch.device) -> bool:
    """Replace kernels that would score every pair in a row. False if the model has its own.

    On a GPU, `sdpa` keeps Transformers' mask over the row: it stores no scores, and a call for each
    example would have its kernel planned for every length.
    """
    if not model._can_set_attn_implementation():
        return False
    kernel = model.config._attn_implementation
    if kernel == "eager" or (kernel == "sdpa" and device.type == "cpu"):
        name = f"{kernel}_per_example"
        AttentionInterface.register(name, partial(_per_example, kernel))
        AttentionMaskInterface.register(name, AttentionMaskInterface()[kernel])
        model.set_attn_implementation(name)
    return True


def _per_example(
    kernel: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Takes [batch, heads, positions, head_dim], and returns the positions before the heads."""
    if kernel == "eager":  # each architecture has its own, next to its layers
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = AttentionInterface()[kernel]
    if options.get("cu_seq_lens_q") is None:
        return attend(module, query, key, value, attention_mask, **options)
    bounds, outputs = options["cu_seq_lens_q"].tolist(), []
    lengths = [end - start for start, end in pairwise(bounds)]
    examples = zip(*(whole.split(lengths, dim=2) for whole in (query, key, value)), strict=True)
    for (start, end), example in zip(pairwise(bounds), examples, strict=True):
        mask = None if attention_mask is None else attention_mask[..., start:end, start:end]
        if kernel == "sdpa" and mask is not None and _is_plain_causal(mask):
            mask = None  # the kernel then skips what lies ahead
        outputs.append(attend(module, *example, mask, **options)[0])
    return torch.cat(outputs, dim=1), None


def _is_plain_causal(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and torch.equal(mask, torch.ones_like(mask).tril())
