"""This rank's part of a tensor that torch may have distributed."""

import torch
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    # `to_local` goes through autograd, which is too slow for every update.
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
