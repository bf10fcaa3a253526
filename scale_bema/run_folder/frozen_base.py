"""What a LoRA run's checkpoint holds in place of the frozen base model."""

from collections.abc import Iterable
from typing import Any, TypedDict

import torch

from scale_bema.parallel import ranks
from scale_bema.sharding.shard import Shard

_BLOCK = 2**22
_MODULUS = 2**31 - 1


class LoRARecord(TypedDict):
    settings: dict[str, Any]
    base_checksum: int
    eos_token_id: int | list[int] | None
    """Where a merged model stops generating. An adapter's files do not say."""


def checksum(frozen: Iterable[tuple[Shard, torch.Tensor]]) -> int:
    """Tells one base model from another, in any layout. A collective.

    It is a sum over elements, rounded to bf16, so no rank needs a whole tensor.
    """
    total = 0
    for shard, local in frozen:
        if shard.owned:
            for block in shard.view(local.data).flatten().split(_BLOCK):
                total += int(block.bfloat16().view(torch.int16).long().square().sum())
    return int(ranks.all_reduce_sum([total % _MODULUS])[0]) % _MODULUS
