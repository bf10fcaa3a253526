"""Making a sharded state dict whole, for the libraries that save only rank 0's."""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from scale_bema.callers import called_by
from scale_bema.checkpoint.local_parts import LocalParts
from scale_bema.errors import UsageError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Shard

_SAVERS = (
    ("accelerate.checkpointing", "save_custom_state"),
    ("lightning.fabric.fabric", "save"),
    ("lightning_fabric.fabric", "save"),
    ("lightning.pytorch.trainer.connectors.checkpoint_connector", "dump_checkpoint"),
    ("pytorch_lightning.trainer.connectors.checkpoint_connector", "dump_checkpoint"),
)
"""Functions that call `state_dict()` on every rank, and keep what rank 0 got."""


def for_caller(state: dict[str, Any], process_group: dist.ProcessGroup | None) -> dict[str, Any]:
    """This rank's part of a state. If one of `_SAVERS` asks, rank 0 gets all of it, on the host."""
    saver = next(filter(None, (called_by(*name) for name in _SAVERS)), None)
    if saver is None:
        return state
    # With this setting of Accelerate's, the first rank of every host writes a copy.
    everywhere = saver.f_locals.get("save_on_each_node", False)
    with ranks.among(process_group):
        check_all_ranks_save()
        names = ranks.broadcast_object([*state["tensors"]])
        whole = {name: _gather(state["tensors"].get(name, {}), everywhere) for name in names}
        return state | {"tensors": whole} if everywhere or ranks.rank() == 0 else state


def check_all_ranks_save() -> None:
    """Raise where a collective would hang, in a script that saves on its main process only."""
    # The others may have to wait for as long as rank 0 takes to write the model.
    if not ranks.StoreBarrier().arrive(wait=ranks.rank() == 0):
        raise UsageError(
            "Each rank holds a part of the average, but only some are saving it. Make this call "
            "on every rank, and not only on the main process."
        )


def _gather(tensors: dict[str, torch.Tensor], everywhere: bool) -> dict[str, torch.Tensor]:
    mine, whole = {key: _owned_pieces(key, tensor) for key, tensor in tensors.items()}, {}
    for key, (shape, dtype) in assembly.global_specs(chain(*mine.values())).items():
        buffer, values = assembly.reduce_buffer(Shard.whole(key, shape), dtype, mine.get(key, ()))
        if everywhere:
            dist.all_reduce(buffer, group=ranks.group())
        else:
            dist.reduce(buffer, group=ranks.group(), group_dst=0)
        if everywhere or ranks.rank() == 0:
            whole[key] = values.to("cpu", copy=True)
    return whole


def _owned_pieces(key: str, tensor: torch.Tensor) -> list[LazyShard]:
    whole = Shard.whole(key, tensor.shape)
    if not isinstance(tensor, LocalParts):
        return [LazyShard.of(whole, tensor)]
    parts = {offset: tensor.parts[offset] for offset in tensor.owned}
    return [LazyShard.of(Shard(key, whole.shape, at, tuple(p.shape)), p) for at, p in parts.items()]
