"""The two layers that Megatron lacks without Transformer Engine.

Its fallback norm refuses sequence parallelism. Its fallback attention refuses context parallelism
and stores a score for every pair of positions.
"""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class RMSNorm(nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        # Tells Megatron to sum the gradient over the tensor ranks, which see different positions.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class CausalAttention(nn.Module):
    """torch's fused attention. Context ranks gather keys and values, and keep their own queries."""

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
            lengths = (packed_seq_params.cu_seqlens_q.diff() // ranks).tolist()
        if ranks > 1:
            group = parallel_state.get_context_parallel_group()
            key, value = (
                tensor_parallel.gather_from_sequence_parallel_region(part, group=group)
                for part in (key, value)
            )
        keys, values = (part.unflatten(0, (ranks, -1)).split(lengths, 1) for part in (key, value))
        examples = zip(query.split(lengths), keys, values, strict=True)
        return torch.cat([self._attend(*example) for example in examples])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`key` and `value` have the context ranks first. Right padding needs no mask."""
        visible = None
        if len(key) > 1:
            positions = _positions_by_rank(len(query), len(key), query.device)
            mine = positions[parallel_state.get_context_parallel_rank()]
            visible = positions.flatten() <= mine[:, None]
        key, value = key.flatten(0, 1), value.flatten(0, 1)
        repeats = query.shape[2] // key.shape[2]
        key, value = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2)
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        dropout = self.config.attention_dropout if self.training else 0.0
        # Tensor ranks hold different heads, so each draws from a stream of its own.
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else nullcontext():
            output = scaled_dot_product_attention(
                query, key, value, attn_mask=visible, dropout_p=dropout, is_causal=visible is None
            )
        return output.permute(2, 0, 1, 3).flatten(2)


def _positions_by_rank(local_len: int, ranks: int, device: torch.device) -> Tensor:
    """Row r has the positions that context rank r holds, as `ContextBatch` deals them."""
    chunks = torch.arange(local_len * ranks, device=device).view(2 * ranks, -1)
    return torch.cat([chunks[:ranks], chunks[ranks:].flip(0)], dim=1)
