"""The hook's view of a torch model or its pipeline stages: plain, DDP or FSDP2."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from scale_bema.engines.torch import base, fsdp1, fsdp2, placement
from scale_bema.engines.torch.base import Part, TorchOptimizerAdapter
from scale_bema.engines.torch.fsdp1 import PIPELINE_REFUSAL, FSDP1Adapter
from scale_bema.engines.torch.placement import local_shards, shards_of
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export.libraries import is_transformers_model
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter, ReferenceAdapter
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shard, local

# JOINED engines.torch.replicas:
# Sharding the average under DDP, where every rank has the whole model (`shard_state=True`).


class RowPartitioner:
    """Gives each rank of `group` an equal range of all elements, rounded to whole rows.

    Rows can be sliced from a tensor in any memory format, which a flat range cannot.
    """

    def __init__(self, group: dist.ProcessGroup, first_rank: int) -> None:
        self._group = group
        self._owned = first_rank in dist.get_process_group_ranks(group)
        self._parts: list[tuple[int, torch.Tensor, slice | None]] = []

    def partition(self, parameters: Mapping[str, torch.Tensor]) -> list[Part]:
        """Divide `parameters`, and return this rank's parts."""
        per_rank = -(-sum(p.numel() for p in parameters.values()) // self._group.size()) or 1
        held, start = [], 0
        for key, parameter in parameters.items():
            shape = tuple(parameter.shape)
            for rank, rows in self._split_rows(parameter, start, per_rank):
                self._parts.append((rank, parameter, rows))
                if rank != self._group.rank():
                    continue
                shard = Shard.whole(key, shape, owned=self._owned)
                if rows is not None:
                    offset, size = (rows.start, *shard.offset[1:]), (rows.stop - rows.start,)
                    shard = Shard(key, shape, offset, size + shape[1:], owned=self._owned)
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


# JOINED engines.torch.adapter:
# The hook's view of a torch model or its pipeline stages: plain, DDP or FSDP2.


def build_adapter(
    model: Any, optimizer: Any, *, shard_state: bool = False, **options: Any
) -> Adapter:
    """See docs/engines.md. `model` may be a list of pipeline stages, and `optimizer` a list too."""
    parts = list(model) if isinstance(model, list | tuple) else [model]
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    with ranks.raise_on_all_ranks():
        if options:
            raise InputError(
                f"A torch model takes no option {next(iter(options))!r} in attach, only "
                f"`shard_state`."
            )
        if not optimizers:
            raise InputError("`optimizer=` is an empty list.")
    uses_fsdp1, has_several = ranks.all_reduce_max(
        [any(map(fsdp1.is_used_in, parts)), len(parts) > 1]
    )
    if not uses_fsdp1:
        return TorchAdapter(parts, optimizers, shard_state)
    if has_several:
        raise UnsupportedError(PIPELINE_REFUSAL)
    return FSDP1Adapter(parts[0], optimizers, shard_state)


class TorchAdapter(TorchOptimizerAdapter):
    """Plain, DDP or FSDP2, which casts the parameters as it gathers them."""

    def __init__(self, parts: list[nn.Module], optimizers: list[Any], shard_state: bool) -> None:
        self._stages, is_pipeline = placement.find(parts)
        super().__init__([stage.module for stage in self._stages], optimizers)
        self.splits_ties = is_pipeline
        self._stage_of: dict[str, placement.Stage] = {}
        self._partitioners: dict[placement.Stage, RowPartitioner] = {}
        self._plain: list[torch.Tensor] | None = None
        """The masters, if each is a whole parameter and so need not be looked up for each use."""
        # PEFT and diffusers files are listed from the model, of which a stage has only a part.
        whole_format = all(
            is_transformers_model(module) and not getattr(module, "peft_config", None)
            for module in self.modules
        )
        self._exports_bare = is_pipeline and ranks.all_reduce_max([not whole_format])[0]
        with ranks.raise_on_all_ranks():
            if shard_state and ranks.world_size() > 1:
                self._split_state()
            self._start()

    def _split_state(self) -> None:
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

    @property
    def exported_model(self) -> nn.Module:
        return nn.Module() if self._exports_bare else self.modules[0]

    def masters(self) -> list[torch.Tensor]:
        if self._plain is not None:
            return self._plain
        return [local(p) if rows is None else p.data[rows] for _, p, rows in self._parts]

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        parts = ((index, *self._parts[index]) for index in indices)
        return {i: local(p) if rows is None else p.data[rows] for i, _, p, rows in parts}

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        tensors = self._tensors()
        self._check_names(tensors)
        for stage in self._stages:
            stage.check_copies()
        return [
            (shard, local(tensor))
            for key, tensor in first_names(tensors).items()
            if tensor not in self._names
            for shard in shards_of(key, tensor, self._stage_of[key].first_rank)
        ]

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
                stack.enter_context(fsdp2.stashed(stage.module, stage.ddp))
            yield

    def follow_model(self, trained: Collection[str] = ()) -> None:
        super().follow_model(trained)
        plain = [p for _, p, rows in self._parts if rows is None and local(p) is p]
        self._plain = plain if len(plain) == len(self._parts) else None

    def _prepare_step(self, optimizer: torch.optim.Optimizer) -> None:
        super()._prepare_step(optimizer)
        for stage in self._stages:
            stage.sample_copies()

    def _tensors(self) -> dict[str, torch.Tensor]:
        found = placement.stored_tensors(self._stages)
        self._stage_of = {key: stage for key, (_, stage) in found.items()}
        return {key: tensor for key, (tensor, _) in found.items()}

    def _parameters(self, named: Collection[str]) -> dict[str, Any]:
        tensors = self._tensors()
        for module in self.modules:
            base.check_model(module)
            base.check_trained(module, tensors, named)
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


# JOINED engines.torch.reference:
# Writing averaged weights into a plain, DDP or FSDP reference model.


def build_reference(model: nn.Module) -> ReferenceAdapter:
    return fsdp1.FSDP1Reference(model) if fsdp1.is_used_in(model) else Reference(model)


class Reference(ReferenceAdapter):
    def __init__(self, model: nn.Module) -> None:
        base.check_model(model)
        self.module, _ = unwrap(model)

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        return local_shards(first_names(named_tensors(self.module)), ranks.members()[0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        fsdp2.reshard(self.module)
        yield
