"""What the trainer needs from an engine, on top of the adapter that the hook needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from scale_bema.parallel.layout import Layout
from scale_bema.train.settings import Settings

if TYPE_CHECKING:  # these need torch, which `--help` and a mistyped flag should not wait for
    from scale_bema.batches import FieldShape
    from scale_bema.sharding.adapter import Adapter
    from scale_bema.train.backends.batching import Batching, MicroBatches


@dataclass(kw_only=True)
class BackendSettings(ABC):
    """One engine's flags, and what follows from them without importing the engine."""

    names_the_run: ClassVar[tuple[str, ...]] = ()
    """The fields that change what is trained, and so count in the default folder's name."""

    @abstractmethod
    def __str__(self) -> str:
        """The engine's name in messages, such as "DeepSpeed ZeRO-3"."""

    @abstractmethod
    def complete(self, settings: Settings, given: Set[str], notes: list[str]) -> Settings:
        """Check `settings` against the engine's own, and add those that its config file states.

        `given` names the settings that the user set, by a flag or in a file.
        """

    @abstractmethod
    def refuse_unused(self, settings: Settings, given: Set[str]) -> None:
        """Raise if a setting that the user gave would have no effect under this engine."""

    @abstractmethod
    def model_ranks(self) -> int:
        """The number of ranks that share one copy of the model."""

    @abstractmethod
    def layout(self, world_size: int, model_config: Any) -> Layout:
        """How `world_size` ranks divide the model. Raises if they cannot."""

    def with_defaults(self, counters: dict[str, Any] | None, *, one_gpu: bool) -> Self:
        """Fill in the unset fields. `counters` is a resumed run's `TrainBackend.counters()`."""
        return self

    def with_model_defaults(
        self, model_config: Any, saved: dict[str, Any] | None, notes: list[str]
    ) -> Self:
        """Add what the model's config asks for. `saved` is a resumed run's `optimization()`."""
        return self

    def environment(self) -> dict[str, str]:
        """Environment variables to set before CUDA starts, unless they are set already."""
        return {}

    def may_fetch(self, repo: str) -> bool:
        """Whether the user has allowed this compiled kernel to be downloaded from the Hub."""
        return False

    def resolved(self) -> dict[str, Any]:
        """The fields, with defaults in place of those that the user left out."""
        return asdict(self)

    def optimization(self) -> dict[str, Any]:
        """Settings of the optimizer and scheduler beyond `Settings`. A resume must keep them."""
        return {}

    def config_file(self) -> str | None:
        """The engine's own config file, if the user gave one."""
        return None

    def accumulation_steps(self) -> int | None:
        """The micro-batches in one step of a rank, if the engine's config file states them."""
        return None

    def masters_on_host(self) -> bool:
        """Whether the optimizer is offloaded, and with it the averages."""
        return False

    # For `scale-bema plan` and `scale-bema shapes`, which start no ranks.

    @abstractmethod
    def local_elements(self, layout: Layout, model: Any) -> int:
        """How many master weights the fullest rank holds. `model` may be on the meta device."""

    @abstractmethod
    def uses_batch_field(self, field: FieldShape, layout: Layout) -> bool:
        """Whether the engine's ranks ever hold this tensor of a batch."""

    def batch_layout(self, layout: Layout) -> Layout:
        """`layout` without the parallel groups that split no tensor of a batch."""
        return layout

    def padded_vocab_size(self, vocab_size: int) -> int:
        return vocab_size

    def smallest_model(self) -> tuple[int, int]:
        """The fewest layers and attention heads that the layout can split."""
        return 1, 1


@dataclass(frozen=True)
class StepResult:
    loss_sum: float
    """This rank's part of the batch's summed loss. The parts of all ranks add up to the whole."""
    grad_norm: float | None
    """The global norm before clipping, if the engine computed it."""
    lr: float
    """The learning rate that was used."""
    applied: bool
    """False if the engine skipped the step because of an overflow."""
    router_aux_loss: float | None = None
    """This rank's part of a router's load-balancing loss, before its coefficient."""


class TrainBackend(Protocol):
    """A Hugging Face model and its optimizer under one engine. Every rank calls every method."""

    data_rank: int
    batching: Batching
    """Packed or padded as the settings ask, but padded if the model cannot be packed."""
    notes: list[str]
    """What the user should know about how this model runs."""

    @property
    def adapter(self) -> Adapter:
        """Its shards have the Hugging Face model's names and shapes, whatever the engine."""

    def train_step(self, batch: MicroBatches, loss_tokens: float, lr: float) -> StepResult:
        """Step on the gradient of the whole batch's summed loss divided by `loss_tokens`."""

    def evaluate(self, batch: MicroBatches) -> float:
        """This rank's part of the summed loss, without gradients or dropout."""

    def reseed(self, seed: int) -> None:
        """Set every random generator from `seed`, with other streams on other data ranks.

        The trainer calls it before each step, so a checkpoint needs no generator state.
        """

    def optimizer_states(self) -> list[dict[str, Any]]:
        """The optimizer's live state dict for each master weight. A dict may be empty.

        A checkpoint stores tensors shaped like the master by shard, and other entries as numbers.
        Resuming writes into these dicts.
        """

    def counters(self) -> dict[str, Any]:
        """The engine's remaining state as JSON values, such as the loss scale."""

    def load_counters(self, counters: dict[str, Any]) -> None:
        """Restore the `counters()` that this engine saved, in any layout."""
