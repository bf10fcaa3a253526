"""Where a rank's tensors lie in the whole model, and which rank stores each.

A model is one stage, or several in a pipeline. Ranks with the same stage are replicas, and the
first of them stores it. A trained parameter belongs to one stage. A frozen one or a buffer may be
in several, if the copies are equal, and the first stage's is stored. Within a stage, a DTensor's
placements say which part of it a rank holds. Every other tensor is whole.
"""

import gc
import hashlib
import itertools
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from scale_bema.errors import InputError, UnsupportedError
from scale_bema.parallel import ranks
from scale_bema.sharding.names import named_tensors, unwrap
from scale_bema.sharding.shard import Shard, local_tensor

_MAX_BOXES = 1 << 16
"""The most shards of one tensor on one rank. A fused gate and up projection has two per expert."""
_SAMPLE_ELEMENTS = 16
"""Elements of each tensor that are compared with its other copies."""
_KEEP_NAMES = (
    "Keep the whole model's names: delete the other stages' layers and parameters, or set them to "
    "None. Put separate models in an `nn.ModuleDict`."
)

_Run = tuple[int, int]
"""Consecutive indices, as (start, length)."""


def check_model(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UnsupportedError(f"{name} belongs to a lazy module: run one forward pass first.")
        if hasattr(parameter, "ds_id"):
            raise UnsupportedError(
                f"{name} is partitioned by DeepSpeed. Pass the engine that `deepspeed.initialize` "
                f"returned instead of the model."
            )


def check_trained(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], named: Collection[str]
) -> None:
    """Raise unless each parameter that is trained or `named` is a plain one among `tensors`."""
    check_model(model)
    stored = set(map(id, tensors.values()))
    also = {id(tensors[name]) for name in named if name in tensors}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and id(parameter) not in also:
            continue
        if id(parameter) not in stored:
            raise UnsupportedError(
                f"{name} is trained, but the model's `state_dict` leaves it out or transforms it, "
                f"so its average could not be exported."
            )
        if not _is_plain(values := local_tensor(parameter)):
            raise UnsupportedError(
                f"{name} is a {type(values).__name__} with layout {values.layout}. Only plain "
                f"dense weights can be averaged: no quantised, float8 or sparse ones."
            )


def _is_plain(tensor: torch.Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not subclass and tensor.layout is torch.strided


def shards_of(key: str, tensor: torch.Tensor, first_rank: int) -> list[Shard]:
    """The shards that make up `local_tensor(tensor)`.

    `first_rank` is the first global rank that holds the tensor. Its replica owns the shards.
    """
    if not isinstance(tensor, DTensor) or not tensor.numel():
        owned = not dist.is_initialized() or dist.get_rank() == first_rank
        return [Shard.whole(key, tensor.shape, owned=owned)]
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        raise UnsupportedError(f"{key} is a DTensor whose mesh leaves out rank {ranks.rank()}.")
    runs = [_runs(indices) for indices in _local_indices(key, tensor, list(coordinate))]
    # With data parallelism outside the mesh, there are several meshes. The one with `first_rank`
    # stores the tensor, on the ranks that come first along each of its replicated axes.
    owned = first_rank in tensor.device_mesh.mesh and all(
        index == 0
        for index, placement in zip(coordinate, tensor.placements, strict=True)
        if placement.is_replicate()
    )
    shards, start = [], 0
    for box in itertools.product(*_row_major(key, runs)):
        offset, size = tuple(run[0] for run in box), tuple(run[1] for run in box)
        shards.append(Shard(key, tuple(tensor.shape), offset, size, start, owned))
        start += math.prod(size)
    return shards


def _local_indices(key: str, tensor: DTensor, coordinate: list[int]) -> list[torch.Tensor]:
    """For each dimension, the indices of the whole tensor that this rank holds.

    Each placement splits a vector of indices just as it split the tensor, which also covers the
    interleaved order that FSDP2 on top of tensor parallelism gives.
    """
    unmappable = UnsupportedError(
        f"{key} is a DTensor with placements {tensor.placements}, which cannot be mapped."
    )
    indices = [torch.arange(length, device="cpu") for length in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        split, dim = getattr(placement, "_split_tensor", None), getattr(placement, "dim", None)
        if split is None or dim is None:
            raise unmappable
        shape = [1] * tensor.ndim
        shape[dim] = len(indices[dim])
        mesh_size = tensor.device_mesh.size(axis)
        parts, _ = split(indices[dim].view(shape), mesh_size, with_padding=False)
        indices[dim] = parts[coordinate[axis]].flatten()
    size, found = torch.Size(map(len, indices)), local_tensor(tensor)
    if size != found.shape and (size.numel() or found.numel()):
        raise unmappable
    return indices


def _runs(indices: torch.Tensor) -> list[_Run]:
    breaks = (indices.diff() != 1).nonzero().flatten() + 1
    return [(int(part[0]), len(part)) for part in indices.tensor_split(breaks) if len(part)]


def _row_major(key: str, runs: list[list[_Run]]) -> list[list[_Run]]:
    """Cut `runs` further, until each box of their product is contiguous in the local tensor."""
    last = max((dim for dim, some in enumerate(runs) if len(some) > 1), default=0)
    singles = [[(first + i, 1) for first, n in some for i in range(n)] for some in runs[:last]]
    cut = [*singles, *runs[last:]]
    if math.prod(map(len, cut)) > _MAX_BOXES:
        raise UnsupportedError(f"{key} is split into more than {_MAX_BOXES} blocks on each rank.")
    return cut


# Pipeline stages


@dataclass(eq=False)
class Stage:
    """A part of the model that this rank runs."""

    module: nn.Module
    ddp: DistributedDataParallel | None
    first_rank: int = 0
    """The global rank of its first replica."""
    copies: set[str] = field(default_factory=set)
    """The names of its tensors that an earlier stage has too, and stores."""
    _samples: dict[str, torch.Tensor] | None = None

    def sample_copies(self) -> None:
        """Sample the copied buffers at the first step, since a load may follow `attach`."""
        if self._samples is None:
            self._samples = self._sample_buffers()

    def check_copies(self) -> None:
        """Raise if training has changed a copied buffer: the stored copy may then be stale."""
        for name, sample in self._sample_buffers().items():
            if _as_text(sample) != _as_text((self._samples or {}).get(name, sample)):
                raise UnsupportedError(
                    f"The buffer {name} is in several pipeline stages and has changed, so its "
                    f"value is ambiguous. Make it non-persistent, or keep it in one stage."
                )

    def _sample_buffers(self) -> dict[str, torch.Tensor]:
        tensors = named_tensors(self.module) if self.copies else {}
        return {
            name: _sample(tensor)
            for name, tensor in tensors.items()
            if name in self.copies and not isinstance(tensor, nn.Parameter)
        }


class _Label(NamedTuple):
    """Identifies a stage: it is equal among its replicas, and differs between stages."""

    names_hash: str
    stage_index: int | None = None
    num_stages: int | None = None


class _TensorInfo(NamedTuple):
    """A summary of one stage's tensor on one rank, to compare with its replicas and copies."""

    rank: int
    label: _Label
    shape: tuple[int, ...]
    is_parameter: bool
    is_trained: bool
    sample: str

    @classmethod
    def of(cls, tensor: torch.Tensor, label: _Label) -> "_TensorInfo":
        is_parameter, sample = isinstance(tensor, nn.Parameter), _as_text(_sample(tensor))
        shape = tuple(tensor.shape)
        return cls(ranks.rank(), label, shape, is_parameter, _is_trained(tensor), sample)


def find_stages(parts: Sequence[nn.Module]) -> tuple[list[Stage], bool]:
    """This rank's stages, and whether the job has more than one. A collective."""
    stages = [Stage(*unwrap(part)) for part in parts]
    with ranks.raise_on_all_ranks():
        for stage in stages:
            check_model(stage.module)
        numbers = _stage_numbers()
        labels = [_label(stage.module, numbers) for stage in stages]
        entries = [
            (stage, name, tensor, _TensorInfo.of(tensor, label))
            for stage, label in zip(stages, labels, strict=True)
            for name, tensor in named_tensors(stage.module).items()
        ]

    # All ranks learn the first rank of each stage, and the first entry under each name.
    first_ranks = _from_first_rank(dict.fromkeys(labels, ranks.members()[ranks.rank()]))
    firsts = _from_first_rank({name: entry for _, name, _, entry in reversed(entries)})
    for stage, label in zip(stages, labels, strict=True):
        stage.first_rank = first_ranks[label]

    # Each rank compares its own entries with those, whether they are replicas or copies.
    seen: dict[str, torch.Tensor] = {}
    with ranks.raise_on_all_ranks():
        for stage, name, tensor, entry in entries:
            if name in seen or entry.label != firsts[name].label:
                stage.copies.add(name)
            if seen.get(name) is not tensor:  # two stages of a rank may share a layer
                _check_same(name, firsts[name], entry, is_copy=name in stage.copies)
            seen.setdefault(name, tensor)
    _check_complete([*first_ranks])
    trains = any(p.requires_grad for stage in stages for p in stage.module.parameters())
    if not ranks.all_reduce_max([trains])[0]:
        raise InputError("The model has no trainable parameters, so there is nothing to average.")
    return stages, len(first_ranks) > 1


def stored_tensors(stages: Sequence[Stage]) -> dict[str, tuple[torch.Tensor, Stage]]:
    """The parameters and persistent buffers that `stages` store, by name."""
    found: dict[str, tuple[torch.Tensor, Stage]] = {}
    for stage in stages:
        for name, tensor in named_tensors(stage.module).items():
            if name in found and found[name][0] is tensor:
                continue
            if name in stage.copies and not _is_trained(tensor):
                continue
            if name in stage.copies or name in found:
                raise UnsupportedError(f"{name} is in two pipeline stages. {_KEEP_NAMES}")
            found[name] = tensor, stage
    return found


def _from_first_rank(mine: dict[Any, Any]) -> dict[Any, Any]:
    """For each key of any rank, the value of the first rank that has it."""
    return ranks.broadcast_object(ranks.reduce_dict(mine))


def _stage_numbers() -> dict[nn.Module, tuple[int, int]]:
    """The index and the count of stages, for each module that a `PipelineStage` runs.

    Two stages with equal names and equal first values would otherwise pass for replicas. A module
    does not refer to its stage, so stages are searched for among the garbage collector's objects.
    """
    pipelining = sys.modules.get("torch.distributed.pipelining")
    if pipelining is None or ranks.world_size() == 1:
        return {}
    base = pipelining.PipelineStage.__base__  # also the base of the tracer's stages
    found = (each for each in gc.get_objects() if type.__subclasscheck__(base, type(each)))
    return {unwrap(each.submod)[0]: (each.stage_index, each.num_stages) for each in found}


def _label(module: nn.Module, numbers: dict[nn.Module, tuple[int, int]]) -> _Label:
    tensors = named_tensors(module)
    names = [name for name, tensor in tensors.items() if _is_trained(tensor)] or [*tensors]
    digest = hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()
    return _Label(digest, *numbers.get(module, ()))


def _check_same(name: str, first: _TensorInfo, mine: _TensorInfo, *, is_copy: bool) -> None:
    where = f"ranks {first.rank} and {mine.rank}"
    if first.rank == mine.rank:
        where = f"two stages of rank {mine.rank}"
    if first.is_trained != mine.is_trained:
        raise UnsupportedError(f"Only one of {where} trains {name}.")
    if is_copy and mine.is_trained:
        raise UnsupportedError(
            f"{name} is trained in {where}, which hold different parts of the model. {_KEEP_NAMES}"
        )
    if not is_copy and not mine.is_parameter:
        return  # replicas may each keep their own statistics
    differs = first.sample and mine.sample and first.sample != mine.sample
    if differs or first.shape != mine.shape:
        raise UnsupportedError(
            f"{name} differs between {where}, and no DTensor says how it is split. If they are "
            f"replicas, attach after wrapping the model in DDP or FSDP2. If they are pipeline "
            f"stages: {_KEEP_NAMES}"
        )


def _check_complete(labels: Sequence[_Label]) -> None:
    """Raise if the ranks together lack a stage of the pipeline."""
    counts = {label.num_stages for label in labels}
    if ranks.group() is not None or None in counts or len(counts) > 1:
        return  # a group may average its own stage
    if missing := set(range(counts.pop() or 0)) - {label.stage_index for label in labels}:
        raise InputError(
            f"No rank passed pipeline stage {min(missing)} to `attach`, so exports would lack it. "
            f"Pass a list of all the rank's model parts."
        )


def _is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A few elements to compare between ranks, or none if the values cannot be compared."""
    values = local_tensor(tensor).detach()
    # Of a DTensor, only the mesh's first rank has the elements that other stages sample too.
    is_first = not isinstance(tensor, DTensor) or not any(tensor.device_mesh.get_coordinate() or ())
    if not is_first or values.is_meta or values.is_quantized or not _is_plain(values):
        return torch.empty(0, device="cpu")
    sample = values.flatten()[:: 1 + values.numel() // _SAMPLE_ELEMENTS]
    return sample.new_empty(sample.shape).copy_(sample)


def _as_text(sample: torch.Tensor) -> str:
    """The sample's bytes in hex, so that NaN equals NaN and packed dtypes can be compared."""
    return bytes(sample.view(torch.uint8).tolist()).hex()
