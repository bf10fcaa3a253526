"""All that an engine supplies: its shards, a step signal and the two ends of a swap.

A new engine is a subclass of `Adapter` in `engines/`. Its four abstract methods and `shards` are
enough for averaging, checkpoints and export. The other methods have defaults that suit an engine
whose model computes with its master weights.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from scale_bema.parallel import ranks
from scale_bema.sharding.shard import LazyShard, Shard


class Listener(Protocol):
    """What an adapter tells the hook, and may ask of it."""

    @property
    def in_swap(self) -> bool: ...

    def before_step(self) -> None:
        """The optimizer is about to step. Raises inside a swap."""

    def after_step(self, skipped: torch.Tensor | None = None, *, idle: bool = False) -> None:
        """The optimizer's step was applied to the masters, unless the flag `skipped` is set.

        A loss scaler's flag is passed on unread, since reading it would wait for the device.
        An `idle` step had no gradients.
        """

    def check_weights(self) -> None:
        """Check whether the user's code has loaded other weights. `before_step` does this too."""

    def optimizer_restored(self) -> None:
        """The optimizer was given the state of a run in progress."""

    def mask_applied(self, master: int, mask: torch.Tensor) -> None:
        """Pruning was made permanent: the master of this index was multiplied by `mask`."""

    def weights_replaced(self, cause: str) -> None:
        """Other weights have replaced the masters, so the average restarts. `cause` says how."""

    def refuse_in_swap(self, action: str) -> None:
        """Raise if averaged weights are swapped in. `action` names the call, for the message."""

    def saving(self, folder: Path) -> AbstractContextManager[None]:
        """Surround an engine's save: write the state to `folder`, and show the live weights."""

    def loading(self, folder: Path | None) -> AbstractContextManager[None]:
        """Surround an engine's load: check the state in `folder` before it, take it over after it.

        `folder` is None for a load of weights alone, at which the average starts again.
        """


class StepSource(Protocol):
    """A step signal that has to work out from optimizers' calls where a step ends."""

    @property
    def optimizers(self) -> list[Any]: ...

    def is_schedule_free(self) -> bool:
        """Whether an optimizer moves the weights for evaluations, and back for training."""

    def weights(self) -> frozenset[int]:
        """The ids of the parameters that any optimizer holds."""

    def catch_up(self) -> None:
        """Report a step whose last optimizer has stepped, if it has not been reported yet."""

    def check(self) -> None:
        """Raise if the model has trained on without steps."""


class Adapter(ABC):
    """One engine's weights on this rank.

    The weights are a list of local tensors, which may be flat buffers of many parameters. The
    lists of `shards`, `masters()` and `working()` run in parallel. Tensors are fetched afresh for
    each use, because engines rebind and move them.
    """

    shards: Sequence[Sequence[Shard]]
    """For each master, where its elements belong. Elements of no shard are padding."""
    modules: Sequence[nn.Module]
    """The model: one module, or a pipeline rank's chunks."""
    refresh_is_collective: bool = False
    """Whether `refresh_model` waits for other ranks."""
    masters_hidden_by: str | None = None
    """If `masters()` gives the working weights, the engine's feature that hides the real ones."""
    splits_ties: bool = False
    """Whether a tied weight may have a name on each of two ranks, as in torch's pipelines."""
    step_watcher: StepSource | None = None

    def __init__(self) -> None:
        self.on_disconnect = ExitStack()
        """Undoes `connect` when it is closed."""
        self.process_group = ranks.group()
        """The ranks that train, if they are not all of the job's."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not connected, and must not disconnect the original."""
        return vars(self) | {"on_disconnect": ExitStack(), "step_watcher": None}

    @abstractmethod
    def masters(self) -> list[torch.Tensor]:
        """The most precise copy of the trained weights. Called on every update: keep it cheap."""

    def some_masters(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        """A few of `masters()`. Called twice a step: override it if there are thousands."""
        masters = self.masters()
        return {index: masters[index] for index in indices}

    def optimized_indices(self) -> Iterable[int]:
        """The indices of the masters that an optimizer updates, unlike a target network's."""
        return range(len(self.shards))

    @abstractmethod
    def working(self) -> list[torch.Tensor]:
        """The same elements in the copy that the model computes with. It may be the master."""

    @abstractmethod
    def unaveraged(self) -> list[tuple[Shard, torch.Tensor]]:
        """Frozen parameters and persistent buffers, each shard with its local tensor."""

    @abstractmethod
    def connect(self, listener: Listener) -> None:
        """Start reporting to `listener`, through `intercept` or `on_disconnect`."""

    @property
    def exported_model(self) -> Any:
        """The object whose `config`, `generation_config` or `peft_config` describes an export."""
        return self.modules[0]

    def as_exported(self, pieces: list[LazyShard]) -> list[LazyShard]:
        """`pieces` under the names and shapes of `exported_model`, if `shards` have others."""
        return pieces

    def applied_steps(self) -> int | None:
        """The engine's own count of applied optimizer steps, if it keeps one."""
        return None

    def follow_model(self, trained: Collection[str] = ()) -> None:  # noqa: B027
        """Bring `shards` up to date with the model. It comes before each read, save and load.

        Masters keep their places, under their present names. Parameters that now take gradients
        are added, and so are frozen ones that a saved state names as `trained`.
        """

    def seems_resumed(self) -> bool:
        """Whether this rank's optimizer was restored before `attach`."""
        return False

    def saved_state(self) -> Path | None:
        """Where the checkpoint that the engine loaded before `attach` would have the state."""
        return None

    def prepare_write(self) -> None:  # noqa: B027
        """Before a write to `working()`, finish all-gathers in flight and free gathered copies."""

    def refresh_model(self) -> None:  # noqa: B027
        """Make the model compute with what was written to `working()`."""

    def restore_model(self) -> None:
        """Takes the place of `refresh_model` when the live weights have been written back."""
        self.refresh_model()

    def preserve_engine_state(self) -> AbstractContextManager[None]:
        """Surround a swap, to put back engine state that it moves, such as random generators."""
        return nullcontext()

    def around_weight_swap(self) -> AbstractContextManager[None]:
        """Surround a swap that writes to `working()`. A swap to the live weights writes nothing."""
        return nullcontext()

    def intercept(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route one object's method through `wrapper(method, *args, **kwargs)` while connected."""
        method, shadowed, connected = getattr(owner, name), name in vars(owner), True

        @functools.wraps(method)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if not connected:
                return method(*args, **kwargs)
            with ranks.use_process_group(self.process_group):
                return wrapper(method, *args, **kwargs)

        def undo() -> None:
            nonlocal connected
            connected = False
            if vars(owner).get(name) is not intercepted:
                return  # wrapped again by someone else, whose wrapper must stay
            if shadowed:
                setattr(owner, name, method)
            else:
                delattr(owner, name)

        setattr(owner, name, intercepted)
        self.on_disconnect.callback(undo)


class ReferenceAdapter(Protocol):
    """A reference model under some engine, whose weights may be overwritten."""

    module: nn.Module

    def tensors(self) -> list[tuple[Shard, torch.Tensor]]:
        """Its parameters and persistent buffers, each shard with its local tensor."""

    def writing(self) -> AbstractContextManager[None]:
        """Surround a write to `tensors()`, so that no gathered copy outlives it."""
