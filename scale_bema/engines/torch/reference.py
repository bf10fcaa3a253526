"""Writing averaged weights into a plain, DDP or FSDP reference model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from scale_bema.engines.torch import checks, flat_parameters, fsdp, fsdp1
from scale_bema.engines.torch.placement import local_shards
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shard


def build_reference(model: nn.Module) -> ReferenceAdapter:
    return fsdp1.FSDP1Reference(model) if flat_parameters.is_used_in(model) else Reference(model)


class Reference(ReferenceAdapter):
    def __init__(self, model: nn.Module) -> None:
        checks.check_model(model)
        self.module, _ = unwrap(model)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return local_shards(first_names(named_tensors(self.module)), ranks.members()[0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        fsdp.reshard(self.module)
        yield
