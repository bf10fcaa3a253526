"""The two layers that Megatron lacks without Transformer Engine.

Its fallback norm refuses sequence parallelism. Its fallback attention refuses context parallelism
and stores a score for every pair of positions.
"""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

_UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        # Tells Megatron to sum the gradient over the tensor ranks, which see different positions.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class CausalAttention(nn.Module):
    """torch's fused attention. Context ranks trade positions for heads, as in DeepSpeed-Ulysses.

    Each then has whole examples, so the kernel's own causal mask serves and none is built.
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
        with sdpa_kernel(_UNPLANNED) if packed_seq_params is not None else nullcontext():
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
    """Every context rank's positions, for this rank's heads. Heads of zeros even out the shares."""
    if ranks == 1:
        return part[None]
    part = pad(part, (0, 0, 0, -part.shape[2] % ranks))
    return _all_to_all(part.unflatten(2, (ranks, -1)).movedim(2, 0))


def _gather_heads(part: Tensor) -> Tensor:
    return part[0] if len(part) == 1 else _all_to_all(part).movedim(0, 2).flatten(2, 3)


def _all_to_all(part: Tensor) -> Tensor:
    return tensor_parallel.all_to_all(parallel_state.get_context_parallel_group(), part)


def _in_order(part: Tensor) -> Tensor:
    """Of 2·CP chunks, `ContextBatch` gives rank r the r-th from the start and from the end."""
    if len(part) == 1:
        return part[0]
    early, late = part.chunk(2, 1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)


def _by_rank(whole: Tensor, ranks: int) -> Tensor:
    if ranks == 1:
        return whole[None]
    early, late = whole.unflatten(0, (2, ranks, -1))
    return torch.cat([early, late.flip(0)], 1)
