"""What the adapters for torch models share, however their weights are split."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from scale_bema.engines import optimizer_state
from scale_bema.engines.optimizer_steps import StepWatcher
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.shard import Shard


class TorchOptimizerAdapter(Adapter):
    """Torch optimizers step the parameters themselves, so those are masters and working weights."""

    shards: list[Sequence[Shard]]

    def __init__(self, model: nn.Module, optimizers: list[Any]) -> None:
        super().__init__()
        self._model, self._optimizers = model, optimizers
        self._trained: dict[str, torch.Tensor] = {}
        self._frozen: list[torch.Tensor] = []
        self.modules, self.shards = [model], []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watcher": None}

    def working(self) -> list[torch.Tensor]:
        return self.masters()

    def seems_resumed(self) -> bool:
        return any(map(optimizer_state.was_restored, self._optimizers))

    def around_weight_swap(self) -> AbstractContextManager[None]:
        return optimizer_state.repeating_mode_switch(self._watcher.optimizers)

    def connect(self, listener: Listener) -> None:
        self._watcher = StepWatcher(self, self._optimizers, listener, self._prepare_step)

    def follow_model(self, trained: Collection[str] = ()) -> None:
        self.track_unfrozen()

    def track_unfrozen(self) -> None:
        if any(parameter.requires_grad for parameter in self._frozen):
            self._track_new_parameters()

    def _prepare_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.track_unfrozen()

    @abstractmethod
    def _track_new_parameters(self) -> object:
        """Add the parameters that take gradients and have no state yet."""
