"""A plain, DDP or FSDP2 model that is given averaged weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from scale_bema.engines.torch import checks, fsdp
from scale_bema.engines.torch.placement import local, shards_of
from scale_bema.engines.torch.wrappers import unwrap
from scale_bema.sharding.names import first_names, named_tensors
from scale_bema.sharding.shard import Shard


class Reference:
    """A `ReferenceAdapter`."""

    def __init__(self, model: nn.Module) -> None:
        checks.check_model(model)
        self.module, _ = unwrap(model)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return [
            (shard, local(tensor))
            for key, tensor in first_names(named_tensors(self.module)).items()
            for shard in shards_of(key, tensor)
        ]

    @contextmanager
    def writing(self) -> Iterator[None]:
        fsdp.reshard(self.module)
        yield
