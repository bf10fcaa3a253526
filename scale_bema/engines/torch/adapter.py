"""The shards, step signal and swap of a torch model or its pipeline stages: plain, DDP or FSDP2."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from scale_bema.engines.torch import fsdp1, fsdp2, placement
from scale_bema.engines.torch.base import Part, TorchOptimizerAdapter
from scale_bema.engines.torch.placement import shards_of
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export.libraries import is_transformers_model
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter, ReferenceAdapter
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shard, local_tensor


def build_adapter(model: Any, optimizer: Any, *, shard_state: bool = False) -> Adapter:
    """`model` may be a list of this rank's pipeline stages, and `optimizer` a list too.

    Args:
        shard_state: Under DDP, each rank averages only an equal share of the weights.
    """
    parts = list(model) if isinstance(model, list | tuple) else [model]
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    # The ranks must choose the same adapter, since each makes its own collectives.
    uses_fsdp1, has_several = ranks.all_reduce_max(
        [any(map(fsdp1.is_used_in, parts)), len(parts) > 1]
    )
    if not uses_fsdp1:
        return TorchAdapter(parts, optimizers, shard_state)
    if has_several:
        raise UnsupportedError(fsdp1.PIPELINE_REFUSAL)
    return fsdp1.FSDP1Adapter(parts[0], optimizers, shard_state)


def build_reference(model: nn.Module) -> ReferenceAdapter:
    return fsdp1.FSDP1Reference(model) if fsdp1.is_used_in(model) else TorchReference(model)


class TorchAdapter(TorchOptimizerAdapter):
    """Each rank averages the parameters of its stages, or its shards of those that are DTensors.

    FSDP2's mixed precision casts only the gathered copies, so the shards are the masters.
    """

    def __init__(self, parts: list[nn.Module], optimizers: list[Any], shard_state: bool) -> None:
        self._stages, is_pipeline = placement.find_stages(parts)
        super().__init__([stage.module for stage in self._stages], optimizers)
        self.splits_ties = is_pipeline
        self._stage_of: dict[str, placement.Stage] = {}
        self._partitioners: dict[placement.Stage, RowPartitioner] = {}
        self._cached_masters: list[torch.Tensor] | None = None
        """The masters, if each is a whole parameter and so need not be looked up for each use."""
        # The file formats of PEFT and diffusers are worked out from the whole model, and a stage
        # has only a part. So such a pipeline is exported as bare tensors.
        is_plain_transformers = all(
            is_transformers_model(module) and not getattr(module, "peft_config", None)
            for module in self.modules
        )
        self._exports_bare = is_pipeline and ranks.all_reduce_max([not is_plain_transformers])[0]
        with ranks.raise_on_all_ranks():
            if shard_state and ranks.world_size() > 1:
                self._split_state()
            self._map_model()

    def _split_state(self) -> None:
        """Divide each stage's masters among its DDP replicas."""
        self.refresh_is_collective = True
        for stage in self._stages:
            if stage.ddp is not None:
                group = stage.ddp.process_group
                self._partitioners[stage] = RowPartitioner(group, stage.first_rank)
            elif any(parameter.requires_grad for parameter in stage.module.parameters()):
                raise InputError(
                    "`shard_state=True` needs the DistributedDataParallel wrapper as the model. "
                    "Under FSDP2 the state is sharded anyway."
                )

    def masters(self) -> list[torch.Tensor]:
        if self._cached_masters is not None:
            return self._cached_masters
        return [local_tensor(p) if rows is None else p.data[rows] for _, p, rows in self._parts]

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        parts = ((index, *self._parts[index]) for index in indices)
        return {i: local_tensor(p) if rows is None else p.data[rows] for i, _, p, rows in parts}

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        tensors = self._tensors()
        self._check_names(tensors)
        for stage in self._stages:
            stage.check_copies()
        return [
            (shard, local_tensor(tensor))
            for key, tensor in first_names(tensors).items()
            if tensor not in self._names
            for shard in shards_of(key, tensor, self._stage_of[key].first_rank)
        ]

    @property
    def exported_model(self) -> nn.Module:
        return nn.Module() if self._exports_bare else self.modules[0]

    def follow_model(self, trained: Collection[str] = ()) -> None:
        super().follow_model(trained)
        plain = [p for _, p, rows in self._parts if rows is None and local_tensor(p) is p]
        self._cached_masters = plain if len(plain) == len(self._parts) else None

    def _parameters(self, named: Collection[str]) -> dict[str, Any]:
        tensors = self._tensors()
        for module in self.modules:
            placement.check_trained(module, tensors, named)
        return {key: tensor for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}

    def _parts_of(self, parameters: dict[str, Any]) -> list[Part]:
        parts = []
        for stage in self._stages:
            own = {key: p for key, p in parameters.items() if self._stage_of[key] is stage}
            if stage in self._partitioners:
                parts += self._partitioners[stage].partition(own)
            else:
                parts += [Part(shards_of(key, p, stage.first_rank), p) for key, p in own.items()]
        return parts

    def _tensors(self) -> dict[str, torch.Tensor]:
        found = placement.stored_tensors(self._stages)
        self._stage_of = {key: stage for key, (_, stage) in found.items()}
        return {key: tensor for key, (tensor, _) in found.items()}

    def _prepare_step(self) -> None:
        super()._prepare_step()
        for stage in self._stages:
            stage.sample_copies()

    def prepare_write(self) -> None:
        for module in self.modules:
            fsdp2.reshard(module)

    def refresh_model(self) -> None:
        for partitioner in self._partitioners.values():
            partitioner.broadcast()

    @contextmanager
    def preserve_engine_state(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stage in self._stages:
                stack.enter_context(_gradients_stashed(stage.module, stage.ddp))
            yield


class TorchReference(ReferenceAdapter):
    """A plain, DDP or FSDP2 model that averaged weights are copied into."""

    def __init__(self, model: nn.Module) -> None:
        placement.check_model(model)
        self.module, _ = unwrap(model)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return [
            (shard, local_tensor(tensor))
            for key, tensor in first_names(named_tensors(self.module)).items()
            for shard in shards_of(key, tensor, ranks.members()[0])
        ]

    @contextmanager
    def writing(self) -> Iterator[None]:
        fsdp2.reshard(self.module)
        yield


class RowPartitioner:
    """For `shard_state=True`: gives each DDP rank an equal range of the elements to average.

    Every rank has the whole model, so in a swap each writes its own range and broadcasts it. Ranges
    are rounded to whole rows, which can be sliced from a tensor in any memory format.
    """

    def __init__(self, group: dist.ProcessGroup, first_rank: int) -> None:
        self._group = group
        self._owned = first_rank in dist.get_process_group_ranks(group)
        self._parts: list[tuple[int, torch.Tensor, slice | None]] = []
        """The parts of all ranks: the rank, the parameter, and its rows or None for all."""

    def partition(self, parameters: Mapping[str, torch.Tensor]) -> list[Part]:
        """Divide `parameters`, and return this rank's parts."""
        per_rank = -(-sum(p.numel() for p in parameters.values()) // self._group.size()) or 1
        held, start = [], 0
        for key, parameter in parameters.items():
            for rank, rows in self._split_rows(parameter, start, per_rank):
                self._parts.append((rank, parameter, rows))
                if rank != self._group.rank():
                    continue
                shard = Shard.whole(key, parameter.shape, owned=self._owned)
                if rows is not None:
                    shard = replace(shard.part((rows,)), owned=self._owned)
                held.append(Part([shard], parameter, rows))
            start += parameter.numel()
        return held

    def _split_rows(
        self, parameter: torch.Tensor, start: int, per_rank: int
    ) -> list[tuple[int, slice | None]]:
        """Each row goes to the rank whose range has the row's first element."""
        first = min(start // per_rank, self._group.size() - 1)
        if parameter.numel() <= 1:
            return [(first, None)]
        count, width = len(parameter), parameter.numel() // len(parameter)
        parts: list[tuple[int, slice | None]] = []
        row = 0
        while row < count:
            rank = (start + row * width) // per_rank
            stop = min(count, -(-((rank + 1) * per_rank - start) // width))
            parts.append((rank, slice(row, stop)))
            row = stop
        return parts if len(parts) > 1 else [(first, None)]

    def broadcast(self) -> None:
        """Send each rank's rows to the others."""
        for rank, parameter, rows in self._parts:
            part = parameter.data if rows is None else parameter.data[rows]
            dense = part.contiguous()
            dist.broadcast(dense, group=self._group, group_src=rank)
            if dense is not part:
                part.copy_(dense)


@contextmanager
def _gradients_stashed(model: nn.Module, ddp: DistributedDataParallel | None) -> Iterator[None]:
    """Stash the pending gradients during the block, and drop any that the block computes."""

    def slots() -> list[fsdp2.Slot]:
        return [*((p, "grad", None) for p in model.parameters()), *fsdp2.gradient_slots(model)]

    def clear() -> None:
        for owner, name, blank in slots():  # listed anew, since a pass may add to them
            setattr(owner, name, blank)

    kept = [(owner, name, getattr(owner, name)) for owner, name, _ in slots()]
    copies = []
    if ddp is not None:
        # A no-grad forward clears this flag, and DDP would then skip its next buffer broadcast.
        kept.append((ddp, "require_forward_param_sync", ddp.require_forward_param_sync))
        if ddp.gradient_as_bucket_view:  # a backward pass writes to the same buckets
            copies = [(p.grad, p.grad.clone()) for p in model.parameters() if p.grad is not None]
    clear()
    try:
        yield
    finally:
        clear()
        for gradient, values in copies:
            gradient.copy_(values)
        for owner, name, value in kept:
            setattr(owner, name, value)
