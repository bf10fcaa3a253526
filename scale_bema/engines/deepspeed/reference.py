"""Writing averaged weights into a reference model under DeepSpeed, which needs no optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from scale_bema.engines.deepspeed.partitions import check_weights_in_memory
from scale_bema.engines.deepspeed.placement import place
from scale_bema.sharding.adapter import ReferenceAdapter
from scale_bema.sharding.shard import Shard


class Reference(ReferenceAdapter):
    module: Any

    def __init__(self, engine: Any) -> None:
        check_weights_in_memory(engine)
        self._engine = engine
        self.module = getattr(engine.module, "_orig_mod", engine.module)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return [pair for each in place(self._engine, self.module) for pair in each.local_shards()]

    @contextmanager
    def writing(self) -> Iterator[None]:
        if not self._engine.zero_optimization_partition_weights():
            yield
            return
        optimizer = self._engine.optimizer
        optimizer.empty_partition_cache()
        for parameter in self.module.parameters():
            parameter.ds_secondary_tensor = None  # hpZ's secondary copy would keep the old weights
        yield
        get_accelerator().synchronize()  # the all-gather stream would not wait for the writes
        if hasattr(optimizer, "checkpoint_event_epilogue"):
            optimizer.checkpoint_event_epilogue()  # gathers the small parameters again
