"""The hook's view of a torch model and its optimizer: plain, DDP or FSDP2."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from scale_bema.engines.torch import checks, fsdp, gradients
from scale_bema.engines.torch.placement import local, shards_of
from scale_bema.engines.torch.replicas import Replicas
from scale_bema.engines.torch.wrappers import unwrap
from scale_bema.errors import InputError, UnsupportedError, UsageError
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.names import first_names, named_tensors
from scale_bema.sharding.shard import Shard


def build_adapter(
    model: Any, optimizer: Any, *, shard_state: bool = False, **options: Any
) -> "TorchAdapter":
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
    return TorchAdapter(model, optimizers, shard_state)


class TorchAdapter(Adapter):
    """The parameters are both masters and working weights: FSDP2 casts them as it gathers them."""

    shards: list[Sequence[Shard]]

    def __init__(self, wrapped: nn.Module, optimizers: list[Any], shard_state: bool) -> None:
        super().__init__()
        self._model, self._ddp = unwrap(wrapped)
        self._optimizers = optimizers
        self._replicas: Replicas | None = None
        self._trained: dict[str, torch.Tensor] = {}
        self._frozen: list[torch.Tensor] = []
        self._held: list[tuple[torch.Tensor, slice | None]] = []
        self.modules, self.shards = [self._model], []
        with ranks.raise_on_all_ranks():
            checks.check_model(self._model)
            if shard_state and ranks.world_size() > 1:
                if self._ddp is None:
                    raise InputError(
                        "`shard_state=True` needs the DistributedDataParallel wrapper as the "
                        "model. Under FSDP2 the state is sharded anyway."
                    )
                self._replicas = Replicas(self._ddp.process_group)
                self.refresh_is_collective = True
            self._take_up_trained()
            for optimizer in optimizers:
                checks.check_optimizer(optimizer, self._trained)
            self.unaveraged()  # so that a frozen tensor that cannot be mapped is refused now
        checks.check_replicas_agree(self._trained)
        self._optimized = self._optimized_now()

    def masters(self) -> list[torch.Tensor]:
        return [local(p) if rows is None else p.data[rows] for p, rows in self._held]

    def working(self) -> list[torch.Tensor]:
        return self.masters()

    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        return [
            (shard, local(tensor))
            for key, tensor in self._tensors().items()
            if key not in self._trained
            for shard in shards_of(key, tensor)
        ]

    def prepare_write(self) -> None:
        fsdp.reshard(self._model)

    def refresh_model(self) -> None:
        if self._replicas is not None:
            self._replicas.broadcast()

    def preserve_engine_state(self) -> AbstractContextManager[None]:
        self._tensors()  # a swap would not reach a parameter that has been replaced
        return gradients.set_aside(self._model, self._ddp)

    def connect(self, listener: Listener) -> None:
        # Hooks, because LR schedulers and Accelerate each replace the instance's `step`.
        stepping = False

        @torch.compiler.disable
        def before(*_: Any) -> None:
            nonlocal stepping
            listener.refuse_in_swap("The optimizer's step")
            optimized = self._optimized_now()
            if optimized != self._optimized or any(p.requires_grad for p in self._frozen):
                self._take_up_trained()
                self._optimized = optimized
            listener.before_step()
            stepping = True

        @torch.compiler.disable
        def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            nonlocal stepping
            # The hooks run twice when a subclass's `step` calls its parent's.
            first, stepping = stepping, False
            # GradScaler calls a fused optimizer even after an overflow, and has it do nothing.
            if first and not getattr(optimizer, "found_inf", False):
                listener.after_step()

        for optimizer in self._optimizers:
            self.on_disconnect(optimizer.register_step_pre_hook(before).remove)
        self.on_disconnect(self._optimizers[-1].register_step_post_hook(after).remove)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = first_names(named_tensors(self._model))
        for key, parameter in self._trained.items():
            if tensors.get(key) is not parameter:
                raise UsageError(
                    f"{key} was replaced or removed after `attach`, so its average cannot go on. "
                    f"Attach after sharding, resizing or preparing the model."
                )
        return tensors

    def _take_up_trained(self) -> None:
        """Add the parameters that take gradients and have no state yet.

        Whether `optimizer` holds them does not matter: another one may.
        """
        tensors = self._tensors()
        checks.check_trained(self._model, tensors)
        others = {
            key: tensor
            for key, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and key not in self._trained
        }
        new: dict[str, torch.Tensor] = {k: p for k, p in others.items() if p.requires_grad}
        held: list[tuple[list[Shard], torch.Tensor, slice | None]]
        if self._replicas is None:
            held = [(shards_of(key, parameter), parameter, None) for key, parameter in new.items()]
        else:
            held = [([shard], p, rows) for shard, p, rows in self._replicas.deal(new)]
        self.shards += [shards for shards, _, _ in held]
        self._held += [(parameter, rows) for _, parameter, rows in held]
        self._trained |= new
        self._frozen = [parameter for key, parameter in others.items() if key not in new]

    def _optimized_now(self) -> list[int]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [id(parameter) for group in groups for parameter in group["params"]]
