"""What the trainer needs from an engine, on top of the adapter that the hook needs."""

from dataclasses import dataclass
from typing import Any, Protocol

from scale_bema.batches import RankBatch
from scale_bema.parallel.layout import Layout
from scale_bema.sharding.adapter import Adapter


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


class TrainBackend(Protocol):
    """A Hugging Face model and its optimizer under one engine. Every rank calls every method.

    An engine's `backend` module makes one with `build_backend(settings, layout, model_config)`.
    """

    layout: Layout
    data_rank: int
    adapter: Adapter
    """Its shards have the Hugging Face model's names and shapes, whatever the engine."""

    def train_step(self, batch: RankBatch, loss_tokens: float, lr: float) -> StepResult:
        """Step on the gradient of the whole batch's summed loss divided by `loss_tokens`."""

    def evaluate(self, batch: RankBatch) -> float:
        """This rank's part of the summed loss, without gradients or dropout."""

    def reseed(self, seed: int) -> None:
        """Set every random generator from `seed`, with other streams on other data ranks.

        The trainer calls it before each step, so a checkpoint needs no generator state.
        """

    def optimizer_states(self) -> list[dict[str, Any]]:
        """For each master, the optimizer's own state dict of it, which may be empty.

        A checkpoint stores tensors shaped like the master by shard, and other entries as numbers.
        Resuming writes into these dicts.
        """

    def counters(self) -> dict[str, Any]:
        """The engine's remaining state as JSON values, such as the loss scale."""

    def load_counters(self, counters: dict[str, Any]) -> None:
        """Take over `counters()` of a run under this engine, in any layout."""
