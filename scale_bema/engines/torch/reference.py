"""Writing averaged weights into a plain, DDP or FSDP2 reference model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from scale_bema.engines.torch import checks, fsdp
from scale_bema.engines.torch.placement import local_shards
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shard


class Reference(ReferenceAdapter):
    def __init__(self, model: nn.Module) -> None:
        checks.check_model(model)
        self.module, _ = unwrap(model)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return local_shards(first_names(named_tensors(self.module)))

    @contextmanager
    def writing(self) -> Iterator[None]:
        fsdp.reshard(self.module)
        yield
