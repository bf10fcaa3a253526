"""Noticing tensors that an RL framework, or Megatron itself, has offloaded by freeing their memory.

Such a tensor keeps its shape, and its storage is resized to 0. Its values are in a copy that only
the offloading code knows of. A tensor that was moved to the host with `.cpu()` needs no care.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from scale_bema.engines.megatron import fsdp
from scale_bema.engines.megatron.fp8_weights import stored
from scale_bema.engines.megatron.placement import unwrapped
from scale_bema.errors import UsageError

INSIDE_A_SWAP = (
    "The model was offloaded inside `with bema.swapped()`, so the live weights could not be put "
    "back, and its copy on the host holds the averaged ones. Restart from a checkpoint, and "
    "offload after the block."
)


def is_freed(tensor: torch.Tensor) -> bool:
    return not tensor.untyped_storage().nbytes() and tensor.numel() > 0


def require_loaded(tensors: Iterable[torch.Tensor], what: str) -> None:
    if any(map(is_freed, tensors)):
        raise UsageError(
            f"{what} are offloaded: their storage has been resized to 0. Nothing was changed. Load "
            f"them back before this call."
        )


def parameters(chunks: Sequence[nn.Module]) -> list[torch.Tensor]:
    held = (fsdp.held_weights(c) if fsdp.wraps(c) else c.parameters() for c in chunks)
    return [stored(tensor) for tensors in held for tensor in tensors]


def buffers(chunks: Sequence[nn.Module]) -> list[torch.Tensor]:
    """The data-parallel wrapper has a `buffers` of its own, which hides torch's."""
    return [buffer for chunk in chunks for buffer in unwrapped(chunk).buffers()]
