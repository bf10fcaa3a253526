"""The hook's view of a torch model and its optimizer: plain, DDP or FSDP2."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from scale_bema.engines import optimizer_state
from scale_bema.engines.torch import checks, flat_parameters, fsdp, gradients
from scale_bema.engines.torch.base import TorchOptimizerAdapter
from scale_bema.engines.torch.fsdp1 import FSDP1Adapter
from scale_bema.engines.torch.placement import local_shards, shards_of
from scale_bema.engines.torch.replicas import LocalPart, RowPartitioner
from scale_bema.errors import InputError, UnsupportedError, UsageError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter
from scale_bema.sharding.dtensor import local
from scale_bema.sharding.names import first_names, named_tensors, unwrap
from scale_bema.sharding.shard import Shard


def build_adapter(
    model: Any, optimizer: Any, *, shard_state: bool = False, **options: Any
) -> Adapter:
    """See docs/torch.md. `optimizer` may be a list, in the order in which its members step."""
    if options:
        raise InputError(
            f"A torch model takes no option {next(iter(options))!r} in attach, only `shard_state`."
        )
    if not isinstance(model, nn.Module):
        raise UnsupportedError(
            "A list of modules is supported under Megatron-Core only. To average several modules, "
            "put them in an `nn.ModuleDict`."
        )
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers:
        raise InputError("`optimizer=` is an empty list.")
    kind = FSDP1Adapter if flat_parameters.is_used_in(model) else TorchAdapter
    return kind(model, optimizers, shard_state)


class TorchAdapter(TorchOptimizerAdapter):
    """Plain, DDP or FSDP2, which casts the parameters as it gathers them."""

    def __init__(self, wrapped: nn.Module, optimizers: list[Any], shard_state: bool) -> None:
        model, self._ddp = unwrap(wrapped)
        super().__init__(model, optimizers)
        self._partitioner: RowPartitioner | None = None
        self._parts: list[LocalPart] = []
        self._plain: list[torch.Tensor] | None = None
        """The masters, if each is a whole parameter and so need not be looked up for each use."""
        with ranks.raise_on_all_ranks():
            checks.check_model(self._model)
            if shard_state and ranks.world_size() > 1:
                if self._ddp is None:
                    raise InputError(
                        "`shard_state=True` needs the DistributedDataParallel wrapper as the "
                        "model. Under FSDP2 the state is sharded anyway."
                    )
                self._partitioner = RowPartitioner(self._ddp.process_group)
                self.refresh_is_collective = True
            self._track_new_parameters()
            for optimizer in optimizers:
                checks.check_optimizer(optimizer, self._trained)
            self.unaveraged()  # so that a frozen tensor that cannot be mapped is refused now
        checks.check_replicas_agree(self._trained)
        self._param_ids: dict[int, list[int]] = {}

    def masters(self) -> list[torch.Tensor]:
        if self._plain is not None:
            return self._plain
        return [local(p) if rows is None else p.data[rows] for _, p, rows in self._parts]

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        parts = ((index, *self._parts[index]) for index in indices)
        return {i: local(p) if rows is None else p.data[rows] for i, _, p, rows in parts}

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        tensors = self._checked_tensors()
        return local_shards({key: t for key, t in tensors.items() if key not in self._trained})

    def prepare_write(self) -> None:
        fsdp.reshard(self._model)

    def refresh_model(self) -> None:
        if self._partitioner is not None:
            self._partitioner.broadcast()

    def preserve_engine_state(self) -> AbstractContextManager[None]:
        self._checked_tensors()  # raises for a replaced parameter, which a swap would miss
        return gradients.stashed(self._model, self._ddp)

    def _prepare_step(self, optimizer: torch.optim.Optimizer) -> None:
        param_ids = [*map(id, optimizer_state.parameters(optimizer))]
        if param_ids != self._param_ids.get(id(optimizer)):
            self._track_new_parameters()
            self._param_ids[id(optimizer)] = param_ids
        self.track_unfrozen()

    def _checked_tensors(self) -> dict[str, torch.Tensor]:
        tensors = first_names(named_tensors(self._model))
        for key, parameter in self._trained.items():
            if tensors.get(key) is not parameter:
                raise UsageError(
                    f"{key} was replaced or removed after `attach`, so its average cannot go on. "
                    f"Attach after sharding, resizing or preparing the model."
                )
        return tensors

    def _track_new_parameters(self) -> None:
        """Add the parameters that take gradients and have no state yet.

        They need not be in `optimizer`: the user may train them with a second one.
        """
        tensors = self._checked_tensors()
        checks.check_trained(self._model, tensors)
        others = {
            key: tensor
            for key, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and key not in self._trained
        }
        new: dict[str, torch.Tensor] = {k: p for k, p in others.items() if p.requires_grad}
        if self._partitioner is None:
            self._parts += [(shards_of(key, p), p, None) for key, p in new.items()]
        else:
            self._parts += self._partitioner.partition(new)
        self.shards[:] = [shards for shards, _, _ in self._parts]
        plain = [p for _, p, rows in self._parts if rows is None and local(p) is p]
        self._plain = plain if len(plain) == len(self._parts) else None
        self._trained |= new
        self._frozen = [parameter for key, parameter in others.items() if key not in new]
