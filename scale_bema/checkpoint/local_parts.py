"""A rank's part of a tensor in a state dict, for other libraries' checkpoints.

`torch.distributed.checkpoint` saves and reshards a `LocalParts` as it does a DTensor. Libraries
that save only rank 0's state dict get whole tensors instead, through `for_caller`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from scale_bema.callers import called_by
from scale_bema.errors import UsageError
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly
from scale_bema.sharding.shard import LazyShard, Shape, Shard

aten = torch.ops.aten
_FOR_EACH_PART = (aten.detach, aten.clone, aten._to_copy, aten.zeros_like, aten.empty_like)

_SAVERS = (
    ("accelerate.checkpointing", "save_custom_state"),
    ("lightning.fabric.fabric", "save"),
    ("lightning_fabric.fabric", "save"),
    ("lightning.pytorch.trainer.connectors.checkpoint_connector", "dump_checkpoint"),
    ("pytorch_lightning.trainer.connectors.checkpoint_connector", "dump_checkpoint"),
)
"""Functions that call `state_dict()` on every rank, and keep what rank 0 got."""

Parts = dict[Shape, torch.Tensor]


class _AnyRows(list):
    """A size that DCP finds equal to any other with the same shape of row."""

    def __ne__(self, other: Any) -> bool:
        return self[1:] != [*other][1:]


class LocalParts(torch.Tensor):
    """Has the whole tensor's shape, but only some of its values. It can be saved and copied.

    A DTensor cannot stand in: a flat range of ZeRO's is up to 2·ndim − 1 boxes of any size.
    Pickled state dicts refer to this class, so it keeps its name, its module and its attributes.
    """

    parts: Parts
    """By the offset of their first corner."""
    owned: list[Shape]
    """The offsets of the parts that this rank writes. It holds replicas of the others."""
    padded: bool
    """Whether it ends in padding rows, whose number depends on the layout."""

    def __new__(
        cls, shape: Shape, parts: Parts, owned: list[Shape], padded: bool = False
    ) -> "LocalParts":
        first = next(iter(parts.values()))
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=first.dtype, device=first.device
        )
        tensor.parts, tensor.owned, tensor.padded = parts, owned, padded
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "LocalParts":
        """What deep copies and the staging of `async_save` need."""
        this, rest, kwargs = args[0], args[1:], kwargs or {}
        operation = func.overloadpacket
        if operation in _FOR_EACH_PART:
            parts = {at: func(part, *rest, **kwargs) for at, part in this.parts.items()}
            return cls(this.shape, parts, this.owned, this.padded)
        if operation is aten.new_empty:  # torch's stager then sets the attributes
            empty = next(iter(this.parts.values())).new_empty(0, **kwargs)
            return cls(rest[0], {(): empty}, [])
        if operation is aten.copy_ and isinstance(this, cls) and isinstance(rest[0], cls):
            for at, part in this.parts.items():
                func(part, rest[0].parts[at], *rest[1:], **kwargs)
            return this
        raise NotImplementedError(
            f"This is one rank's part of BEMA's state, and has no {func}. To read whole tensors, "
            f"use `bema.named_tensors()`."
        )

    def size(self, dim: int | None = None) -> Any:
        """DCP refuses a saved tensor of another size, but the padding rows may differ."""
        if dim is not None:
            return self.shape[dim]
        return _AnyRows(self.shape) if self.padded else self.shape

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LocalParts(shape={tuple(self.shape)}, parts={self.parts})"

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
            if chunk.offsets in self.owned
        ]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(at), part.shape) for at, part in self.parts.items()]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.parts[tuple(index.offset or ())]


torch.serialization.add_safe_globals([LocalParts])


def for_caller(state: dict[str, Any], process_group: dist.ProcessGroup | None) -> dict[str, Any]:
    """This rank's part of a state. If one of `_SAVERS` asks, rank 0 gets all of it, on the host."""
    saver = next(filter(None, (called_by(*name) for name in _SAVERS)), None)
    if saver is None:
        return state
    # With this setting of Accelerate's, the first rank of every host writes a copy.
    everywhere = saver.f_locals.get("save_on_each_node", False)
    with ranks.use_process_group(process_group):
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
    """The whole tensors on the host: on rank 0, or with `everywhere` on all ranks."""
    pieces = (piece for key, tensor in tensors.items() for piece in _owned_pieces(key, tensor))
    gather, whole = assembly.Gather(pieces, "Gathering the average's state"), {}
    for key in gather.specs:
        values = gather.read(key, ())
        if everywhere or ranks.rank() == 0:
            whole[key] = values.to("cpu", copy=True)
    return whole


def _owned_pieces(key: str, tensor: torch.Tensor) -> list[LazyShard]:
    whole = Shard.whole(key, tensor.shape)
    if not isinstance(tensor, LocalParts):
        return [LazyShard.of(whole, tensor)]
    parts = {offset: tensor.parts[offset] for offset in tensor.owned}
    return [LazyShard.of(Shard(key, whole.shape, at, tuple(p.shape)), p) for at, p in parts.items()]
