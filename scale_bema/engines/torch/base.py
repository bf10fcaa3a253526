"""What the adapters for torch models share, however their weights are split."""

import functools
import operator
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize, prune

from scale_bema.callers import called_by
from scale_bema.engines import optimizer_steps
from scale_bema.engines.optimizer_steps import StepWatcher
from scale_bema.errors import InputError, UnsupportedError, UsageError
from scale_bema.sharding.adapter import Adapter, Listener
from scale_bema.sharding.shard import Shard, local

# JOINED engines.torch.checks:
# The set-ups that `attach` refuses, because their average would be silently wrong.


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
        if not is_plain(values := local(parameter)):
            raise UnsupportedError(
                f"{name} is a {type(values).__name__} with layout {values.layout}. Only plain "
                f"dense weights can be averaged: no quantised, float8 or sparse ones."
            )


def is_plain(tensor: torch.Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not subclass and tensor.layout is torch.strided


def check_optimizers(optimizers: Sequence[Any], parameters: Iterable[torch.Tensor]) -> None:
    """An optimizer may hold only frozen `parameters`, as in a frozen stage or before unfreezing."""
    mine = set(parameters)
    trained = {parameter for parameter in mine if parameter.requires_grad}
    held = [_held_by(optimizer) for optimizer in optimizers]
    misses_trained = bool(trained) and all(map(trained.isdisjoint, held))
    for optimizer, its_own in zip(optimizers, held, strict=True):
        if misses_trained or (its_own and mine.isdisjoint(its_own)):
            raise InputError(
                f"This {type(optimizer).__name__} holds none of the model's trainable parameters. "
                f"With FSDP, build it after `fully_shard` or after wrapping; with Accelerate, "
                f"attach after `prepare`."
            )


def _held_by(optimizer: Any) -> list[torch.Tensor]:
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise InputError(
            f"`optimizer=` takes a torch optimizer, not a {type(optimizer).__name__}. A wrapper "
            f"of one needs `step` and `param_groups`."
        )
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


# JOINED engines.torch.model_changes:
# Noticing what a loop does to its model between steps: new layers, pruning, parametrizations.


class Snapshot:
    """What some modules' tables of layers or parameters hold, for a quick check at each step."""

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
    """FSDP2 leaves one in a parameter's place after a forward pass."""
    if now is None or not isinstance(before, DTensor):
        return False
    return getattr(now, "device_mesh", None) != before.device_mesh


class Follower(Protocol):
    def masking(self, parameter: torch.Tensor, mask: torch.Tensor) -> AbstractContextManager[None]:
        """Surround the multiplication of any model's `parameter` by its pruning mask."""

    def rewriting(self, parameter: torch.Tensor, new: torch.Tensor) -> AbstractContextManager[None]:
        """Surround the write that gives any model's `parameter` another meaning."""


_followers: WeakSet[Follower] = WeakSet()


def report_to(follower: Follower, until: ExitStack) -> None:
    _wrap_torch()
    _followers.add(follower)
    until.callback(_followers.discard, follower)


@functools.cache
def _wrap_torch() -> None:
    """Torch has no hooks for these writes, and they leave no trace but the new values."""
    remove, write = prune.BasePruningMethod.remove, parametrize._maybe_set

    @functools.wraps(remove)
    def remove_pruning(method: prune.BasePruningMethod, module: nn.Module) -> None:
        parameter = getattr(module, f"{method._tensor_name}_orig")
        mask = getattr(module, f"{method._tensor_name}_mask")
        with ExitStack() as stack:
            for follower in _followers:
                stack.enter_context(follower.masking(parameter, mask))
            remove(method, module)

    @functools.wraps(write)
    def write_original(parameter: torch.Tensor, new: torch.Tensor) -> None:
        with ExitStack() as stack:
            # An assignment to a parametrized weight is an ordinary write, such as a projection.
            if not called_by(parametrize.__name__, "right_inverse"):
                for follower in _followers:
                    stack.enter_context(follower.rewriting(parameter, new))
            write(parameter, new)

    setattr(prune.BasePruningMethod, "remove", remove_pruning)  # noqa: B010 (for mypy)
    setattr(parametrize, "_maybe_set", write_original)  # noqa: B010


# JOINED engines.torch.base:
# What the adapters for torch models share, however their weights are split.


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
        self._snapshot = Snapshot()

    def _start(self) -> None:
        self.follow_model()
        trained = map(self._trained_as, self._names)
        check_optimizers(self._optimizers, [*trained, *self._frozen])
        self.unaveraged()  # so that a frozen tensor that cannot be mapped is refused now

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watcher": None, "_listener": None}

    def working(self) -> list[torch.Tensor]:
        return self.masters()

    def stepped(self) -> list[int]:
        held, sources = self._watcher.weights(), (part.source for part in self._parts)
        return [i for i, source in enumerate(sources) if id(self._trained_as(source)) in held]

    def seems_resumed(self) -> bool:
        return any(map(optimizer_steps.was_restored, self._optimizers))

    def around_weight_swap(self) -> AbstractContextManager[None]:
        return optimizer_steps.deferring_mode_switches(self._watcher.optimizers)

    def connect(self, listener: Listener) -> None:
        self._watcher = StepWatcher(self, self._optimizers, listener, self._prepare_step)
        self._listener = listener
        report_to(self, until=self.on_disconnect)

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
        self._snapshot = Snapshot(t for each in layers for t in self._tables(each))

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
