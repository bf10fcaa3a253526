"""What the adapters for torch models share, however their weights are split."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from scale_bema.engines import optimizer_state
from scale_bema.engines.optimizer_steps import StepWatcher
from scale_bema.engines.torch import checks, model_changes
from scale_bema.errors import UsageError
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.dtensor import local
from scale_bema.sharding.shard import Shard


class Part(NamedTuple):
    """One master."""

    shards: list[Shard]
    source: Any
    """The parameter, or under FSDP1 its place in a flat one. It is followed by identity."""
    index: Any = None
    """Which of the source's local elements the master has. None is all of them."""


class TorchOptimizerAdapter(Adapter):
    """Torch optimizers step the parameters themselves, so those are masters and working weights."""

    shards: list[Sequence[Shard]]

    def __init__(self, modules: list[nn.Module], optimizers: list[Any]) -> None:
        super().__init__()
        self.modules, self.shards, self._optimizers = modules, [], optimizers
        self._parts: list[Part] = []
        self._names: dict[Any, list[str]] = {}
        """The trained parameters, each with its present name and the ties that a load asks for."""
        self._frozen: list[torch.Tensor] = []
        self._snapshot = model_changes.Snapshot()

    def _start(self) -> None:
        self.follow_model()
        trained = map(self._trained_as, self._names)
        checks.check_optimizers(self._optimizers, [*trained, *self._frozen])
        self.unaveraged()  # so that a frozen tensor that cannot be mapped is refused now

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watcher": None, "_listener": None}

    def working(self) -> list[torch.Tensor]:
        return self.masters()

    def stepped(self) -> list[int]:
        held, sources = self._watcher.weights(), (part.source for part in self._parts)
        return [i for i, source in enumerate(sources) if id(self._trained_as(source)) in held]

    def seems_resumed(self) -> bool:
        return any(map(optimizer_state.was_restored, self._optimizers))

    def around_weight_swap(self) -> AbstractContextManager[None]:
        return optimizer_state.deferring_mode_switches(self._watcher.optimizers)

    def connect(self, listener: Listener) -> None:
        self._watcher = StepWatcher(self, self._optimizers, listener, self._prepare_step)
        self._listener = listener
        model_changes.report_to(self, until=self.on_disconnect)

    def follow_model(self, trained: Collection[str] = ()) -> None:
        # New parameters need not be in an optimizer: the user may train them with a second one.
        parameters = self._parameters(trained)
        names: dict[Any, list[str]] = {}
        for name, source in parameters.items():
            # A state from a pipeline has a tied weight under each stage's name for it.
            if source not in names or name in trained:
                names.setdefault(source, []).append(name)
        self._check_present(names)
        new = {
            own[0]: source
            for source, own in names.items()
            if source not in self._names
            and (self._trained_as(source).requires_grad or any(name in trained for name in own))
        }
        self._parts += self._parts_of(new)
        present = {source: names[source] for source in (*self._names, *new.values())}
        if new or any(own != present[source] for source, own in self._names.items()):
            self.shards[:] = [_named(part.shards, present[part.source]) for part in self._parts]
        self._names = present
        self._frozen = [self._trained_as(source) for source in names if source not in present]
        layers = (layer for module in self.modules for layer in module.modules())
        self._snapshot = model_changes.Snapshot(t for each in layers for t in self._tables(each))

    def _prepare_step(self, optimizer: torch.optim.Optimizer) -> None:
        if any(p.requires_grad for p in self._frozen) or not self._snapshot.is_current():
            self.follow_model()

    def _check_present(self, sources: Collection[Any]) -> None:
        for source, names in self._names.items():
            if source not in sources:
                raise UsageError(
                    f"{names[0]} was replaced or removed after `attach`, so its average cannot go "
                    f"on. Attach after sharding, resizing or preparing the model."
                )

    def _check_names(self, sources: Mapping[str, Any]) -> None:
        """`follow_model` has seen to this, except inside a swap."""
        self._check_present(set(sources.values()))
        for source, names in self._names.items():
            if sources.get(names[0]) not in {source}:  # by hash, as `==` compares elements
                raise UsageError(
                    f"{names[0]} was renamed inside `with bema.swapped()`. Read the weights after "
                    f"the block."
                )

    @contextmanager
    def masking(self, parameter: torch.Tensor, mask: torch.Tensor) -> Iterator[None]:
        if parameter not in self._names:
            yield
            return
        self._listener.refuse_in_swap("prune.remove()")
        laid_out = local(torch.ones_like(parameter).mul_(mask))  # a DTensor's mask may be whole
        yield
        for master, (_, source, rows) in enumerate(self._parts):
            if source is parameter:
                self._listener.mask_applied(master, laid_out if rows is None else laid_out[rows])

    @contextmanager
    def rewriting(self, parameter: torch.Tensor, new: torch.Tensor) -> Iterator[None]:
        if parameter not in self._names or torch.equal(parameter, new):
            yield
            return
        name = self._names[parameter][0]
        self._listener.refuse_in_swap(f"A parametrization that rewrites {name}")
        if new.shape != parameter.shape:
            raise UsageError(
                f"This parametrization would give {name} another shape, so its average could not "
                f"go on. Detach first, and attach again afterwards."
            )
        yield
        self._listener.weights_replaced(f"a change of parametrization rewrote {name}")

    @abstractmethod
    def _parameters(self, named: Collection[str]) -> dict[str, Any]:
        """The sources, under all their names. Raises if a trained or `named` one is unfit."""

    @abstractmethod
    def _parts_of(self, parameters: dict[str, Any]) -> list[Part]:
        """The masters for some of what `_parameters` has just returned."""

    def _trained_as(self, source: Any) -> torch.Tensor:
        """What an optimizer would hold."""
        return source

    def _tables(self, layer: nn.Module) -> list[Any]:
        """Where a change to `layer` shows."""
        return [layer._modules, layer._parameters]


def _named(shards: list[Shard], names: list[str]) -> list[Shard]:
    """`shards` under each of `names`. They are stored under the first."""
    return [
        replace(shard, key=name, owned=shard.owned and name == names[0])
        for name in names
        for shard in shards
    ]
