"""The targets' log-probabilities from hidden states, with few logits in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Float32, Int64
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

CPU_LOGITS, GPU_LOGITS = 2**24, 2**27
"""The logits in one chunk: 64 and 512 MiB in fp32."""


def chunk_len(local_vocab: int) -> int:
    """The positions in one chunk."""
    return max(1, (GPU_LOGITS if torch.cuda.is_available() else CPU_LOGITS) // local_vocab)


def loss_positions(loss_weights: Float32[Tensor, "batch seq_len"]) -> Int64[Tensor, " positions"]:
    """The flat indices of the positions that have a loss.

    There is always at least one, so that every rank has a gradient for every weight.
    """
    positions = loss_weights.flatten().nonzero()[:, 0]
    return positions if len(positions) else positions.new_zeros(1)


def chunked_log_probs(
    score: Callable[[Tensor, Tensor], Tensor],
    hidden: Float[Tensor, "batch seq_len hidden_size"],
    targets: Int64[Tensor, "batch seq_len"],
    positions: Int64[Tensor, " positions"],
    local_vocab: int,
) -> Float32[Tensor, "batch seq_len"]:
    """`score(hidden, targets)` at `positions`, a chunk at a time, and 0 elsewhere.

    The backward pass recomputes each chunk's logits, except those of the chunk that was scored
    last. It needs those first, so keeping them does not raise the peak memory.
    """
    size = chunk_len(local_vocab)
    kept, *recomputed = zip(
        hidden.flatten(0, 1)[positions].split(size),
        targets.flatten()[positions].split(size),
        strict=True,
    )
    others = [checkpoint(score, *chunk, use_reentrant=False) for chunk in recomputed]
    scores = torch.cat([score(*kept), *others])
    return scores.new_zeros(targets.numel()).index_copy(0, positions, scores).view_as(targets)


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Inside, calling `module` runs its hooks and `forward(original_forward, *arguments)`."""
    own = vars(module).get("forward")
    module.forward = partial(forward, module.forward)
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own
