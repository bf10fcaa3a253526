"""What the adapters for torch models share: following the model's parameters through a run.

A torch optimizer steps the parameters themselves, so they are both masters and working weights.
Between steps a loop may add, unfreeze, wrap, prune or parametrize layers, and the list of masters
has to keep up with that.
"""

import functools
import operator
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize, prune

from scale_bema.callers import called_by
from scale_bema.engines import optimizer_state
from scale_bema.engines.optimizer_steps import StepWatcher
from scale_bema.errors import InputError, UsageError
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.shard import Shard, local_tensor

_connected: WeakSet["TorchOptimizerAdapter"] = WeakSet()
"""The adapters to notify when torch's pruning or a parametrization rewrites a parameter."""


class Part(NamedTuple):
    """One master: the elements of one parameter that this rank averages."""

    shards: list[Shard]
    source: Any
    """The parameter, or under FSDP1 its place in a flat one. A rename does not change it."""
    index: Any = None
    """Which of the source's local elements the master has. None is all of them."""


class TorchOptimizerAdapter(Adapter):
    """A subclass lists the model's parameters, and says which part of each this rank holds."""

    shards: list[Sequence[Shard]]
    step_watcher: StepWatcher

    def __init__(self, modules: list[nn.Module], optimizers: list[Any]) -> None:
        super().__init__()
        self.modules, self.shards, self._optimizers = modules, [], optimizers
        self._parts: list[Part] = []
        self._names: dict[Any, list[str]] = {}
        """The current names of each averaged parameter, by its `Part.source`."""
        self._frozen: list[torch.Tensor] = []
        self._structure = _Structure()

    def _map_model(self) -> None:
        """A subclass calls this once it is set up. It raises if the model cannot be averaged."""
        self.follow_model()
        trained = map(self._optimizer_param, self._names)
        _check_optimizers(self._optimizers, [*trained, *self._frozen])
        self.unaveraged()  # so that a frozen tensor that cannot be mapped is refused now

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_listener": None}

    def working(self) -> list[torch.Tensor]:
        return self.masters()

    def optimized_indices(self) -> list[int]:
        held = self.step_watcher.weights()
        return [i for i, p in enumerate(self._parts) if id(self._optimizer_param(p.source)) in held]

    def follow_model(self, trained: Collection[str] = ()) -> None:
        # A tied parameter goes by its first name, and by any other that a saved state has in
        # `trained`. A state from a pipeline has each stage's name for it.
        names: dict[Any, list[str]] = {}
        for name, source in self._parameters(trained).items():
            if source not in names or name in trained:
                names.setdefault(source, []).append(name)
        self._check_present(names)

        # New masters go at the end, so that the others keep their places. They need not be in an
        # optimizer: the user may train them with a second one.
        new = {
            own[0]: source
            for source, own in names.items()
            if source not in self._names
            and (
                self._optimizer_param(source).requires_grad or any(name in trained for name in own)
            )
        }
        self._parts += self._parts_of(new)
        present = {source: names[source] for source in (*self._names, *new.values())}
        renamed = any(own != present[source] for source, own in self._names.items())
        if new or renamed:
            self.shards[:] = [
                _under_names(part.shards, present[part.source]) for part in self._parts
            ]
        self._names = present

        # What `_prepare_step` looks at, to tell cheaply whether the model has changed again.
        self._frozen = [self._optimizer_param(source) for source in names if source not in present]
        layers = (layer for module in self.modules for layer in module.modules())
        self._structure = _Structure(table for layer in layers for table in self._tables(layer))

    def _check_present(self, sources: Collection[Any]) -> None:
        for source, names in self._names.items():
            if source not in sources:
                raise UsageError(
                    f"{names[0]} was replaced or removed after `attach`, so its average cannot go "
                    f"on. Attach after sharding, resizing or preparing the model."
                )

    def _check_names(self, sources: Mapping[str, Any]) -> None:
        """Raise if the model has changed inside a swap, where `follow_model` does not run."""
        self._check_present(set(sources.values()))
        for source, names in self._names.items():
            if sources.get(names[0]) not in {source}:  # by hash, as `==` compares elements
                raise UsageError(
                    f"{names[0]} was renamed inside `with bema.swapped()`. Read the weights after "
                    f"the block."
                )

    def connect(self, listener: Listener) -> None:
        self._listener = listener
        self.step_watcher = StepWatcher(self, self._optimizers, listener, self._prepare_step)
        _patch_pruning_and_parametrize()
        _connected.add(self)
        self.on_disconnect.callback(_connected.discard, self)

    def _prepare_step(self) -> None:
        if any(p.requires_grad for p in self._frozen) or not self._structure.is_current():
            self.follow_model()

    def seems_resumed(self) -> bool:
        return any(map(optimizer_state.was_restored, self._optimizers))

    def around_weight_swap(self) -> AbstractContextManager[None]:
        return optimizer_state.deferring_mode_switches(self.step_watcher.optimizers)

    # Writes to an averaged parameter by torch's utilities

    @contextmanager
    def _around_masking(self, parameter: torch.Tensor, mask: torch.Tensor) -> Iterator[None]:
        """Surround the multiplication of `parameter` by its pruning mask."""
        self._listener.refuse_in_swap("prune.remove()")
        # A DTensor's mask may be whole. The product is sharded like the parameter.
        local_mask = local_tensor(torch.ones_like(parameter).mul_(mask))
        yield
        for index, (_, source, rows) in enumerate(self._parts):
            if source is parameter:
                self._listener.mask_applied(index, local_mask if rows is None else local_mask[rows])

    @contextmanager
    def _around_rewrite(self, parameter: torch.Tensor, new: torch.Tensor) -> Iterator[None]:
        """Surround the write by which a parametrization gives `parameter` another meaning."""
        name = self._names[parameter][0]
        self._listener.refuse_in_swap(f"A parametrization that rewrites {name}")
        if new.shape != parameter.shape:
            raise UsageError(
                f"This parametrization would give {name} another shape, so its average could not "
                f"go on. Detach first, and attach again afterwards."
            )
        yield
        self._listener.weights_replaced(f"a change of parametrization rewrote {name}")

    # What a subclass supplies

    @abstractmethod
    def _parameters(self, named: Collection[str]) -> dict[str, Any]:
        """Each parameter's source by name. Raises if a trained or `named` one cannot be mapped."""

    @abstractmethod
    def _parts_of(self, parameters: dict[str, Any]) -> list[Part]:
        """This rank's masters for some of the entries that `_parameters` has just returned."""

    def _optimizer_param(self, source: Any) -> torch.Tensor:
        """The tensor that an optimizer would hold for `source`."""
        return source

    def _tables(self, layer: nn.Module) -> list[Any]:
        """The dicts of `layer` that `_Structure` watches for changes."""
        return [layer._modules, layer._parameters]


def _under_names(shards: list[Shard], names: list[str]) -> list[Shard]:
    """`shards` under each of `names`. They are stored under the first."""
    return [
        replace(shard, key=name, owned=shard.owned and name == names[0])
        for name in names
        for shard in shards
    ]


def _check_optimizers(optimizers: Sequence[Any], parameters: Iterable[torch.Tensor]) -> None:
    """Refuse another model's optimizers. One with only frozen `parameters` is accepted."""
    for optimizer in optimizers:
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
            raise InputError(
                f"`optimizer=` takes a torch optimizer, not a {type(optimizer).__name__}. A "
                f"wrapper of one needs `step` and `param_groups`."
            )
    ours = set(parameters)
    trained = {parameter for parameter in ours if parameter.requires_grad}
    held = [optimizer_state.parameters(optimizer) for optimizer in optimizers]
    misses_trained = bool(trained) and all(map(trained.isdisjoint, held))
    for optimizer, its_own in zip(optimizers, held, strict=True):
        if misses_trained or (its_own and ours.isdisjoint(its_own)):
            raise InputError(
                f"This {type(optimizer).__name__} holds none of the model's trainable parameters. "
                f"With FSDP, build it after `fully_shard` or after wrapping; with Accelerate, "
                f"attach after `prepare`."
            )


class _Structure:
    """A record of the dicts in which layers keep their children and their parameters.

    It is compared at every step, so it is held in flat lists that need no Python loop.
    """

    def __init__(self, tables: Iterable[Any] = ()) -> None:
        self._tables = [table for table in tables if isinstance(table, dict)]  # not TorchScript's
        self._holders = [table for table in self._tables for _ in table]
        self._names = [name for table in self._tables for name in table]
        self._values = [value for table in self._tables for value in table.values()]

    def is_current(self) -> bool:
        if sum(map(len, self._tables)) != len(self._values):
            return False
        found = list(map(dict.get, self._holders, self._names))
        if all(map(operator.is_, found, self._values)):
            return True
        pairs = zip(found, self._values, strict=True)
        return all(now is before or _is_gathered_copy(now, before) for now, before in pairs)


def _is_gathered_copy(now: Any, before: Any) -> bool:
    """After a forward pass, FSDP2 may leave a gathered copy in a sharded parameter's place."""
    if now is None or not isinstance(before, DTensor):
        return False
    return getattr(now, "device_mesh", None) != before.device_mesh


@functools.cache
def _patch_pruning_and_parametrize() -> None:
    """Report `prune.remove` and parametrizations' writes to adapters. torch has no such hooks."""
    remove, write = prune.BasePruningMethod.remove, parametrize._maybe_set

    @functools.wraps(remove)
    def remove_pruning(method: prune.BasePruningMethod, module: nn.Module) -> None:
        parameter = getattr(module, f"{method._tensor_name}_orig")
        mask = getattr(module, f"{method._tensor_name}_mask")
        with ExitStack() as stack:
            for adapter in _connected:
                if parameter in adapter._names:
                    stack.enter_context(adapter._around_masking(parameter, mask))
            remove(method, module)

    @functools.wraps(write)
    def write_original(parameter: torch.Tensor, new: torch.Tensor) -> None:
        with ExitStack() as stack:
            # An assignment to a parametrized weight is an ordinary write, such as a projection.
            if not called_by(parametrize.__name__, "right_inverse"):
                for adapter in _connected:
                    if parameter in adapter._names and not torch.equal(parameter, new):
                        stack.enter_context(adapter._around_rewrite(parameter, new))
            write(parameter, new)

    setattr(prune.BasePruningMethod, "remove", remove_pruning)  # noqa: B010 (for mypy)
    setattr(parametrize, "_maybe_set", write_original)  # noqa: B010
