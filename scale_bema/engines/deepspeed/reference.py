"""Writing averaged weights into a reference model under DeepSpeed, which needs no optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from scale_bema.engines.deepspeed import cpu
from scale_bema.engines.deepspeed.gathered import Gathered
from scale_bema.engines.deepspeed.placement import place
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.shard import Shard


class Reference(ReferenceAdapter):
    module: Any

    def __init__(self, engine: Any) -> None:
        cpu.wait_for_every_gather()
        self._engine = engine
        self.module = getattr(engine.module, "_orig_mod", engine.module)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return [pair for each in place(self._engine, self.module) for pair in each.local_shards()]

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._engine.zero_optimization_partition_weights():
            yield
            return
        gathered = Gathered(self._engine, self.module.parameters())
        gathered.release()
        yield
        gathered.regather()
