"""The hook that users hold: `attach`, and the object that it returns."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from scale_bema.averaging.adapter import Adapter
from scale_bema.averaging.average import Average, Progress, Weights, state_device
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.shard import Piece
from scale_bema.averaging.swap import Swap, leaving_no_trace
from scale_bema.checkpoint import assembly, atomic, bema_state
from scale_bema.checkpoint.export import MAX_FILE_BYTES, export
from scale_bema.checkpoint.model_format import format_for
from scale_bema.checkpoint.reference import Destination
from scale_bema.engines.dispatch import adapter_for, receiver_for
from scale_bema.errors import CheckpointError, InputError, UsageError
from scale_bema.parallel import ranks

_attached: WeakValueDictionary[int, "_Connection"] = WeakValueDictionary()
"""By the id of a module. An entry goes when both its hook and its optimizer are gone."""


def attach(
    model: Any,
    config: BEMAConfig | None = None,
    *,
    optimizer: Any = None,
    device: str | torch.device | None = None,
    **options: Any,
) -> "BEMA":
    """Start averaging a model's weights. Every rank calls it, and the loop stays as it is.

    Args:
        model: A DeepSpeed engine, Megatron-Core model chunks, or a torch module (plain, DDP or
            FSDP2).
        config: BEMA's settings.
        optimizer: The optimizer that trains `model`. A DeepSpeed engine has its own.
        device: Where this rank keeps its share of the state. By default, beside the weights.
        options: Settings that only one engine has.
    """
    if config is not None and not isinstance(config, BEMAConfig):
        raise InputError(
            f"The second argument of attach is a BEMAConfig, not a {type(config).__name__}. "
            f"Pass an optimizer as `optimizer=`."
        )
    return BEMA(adapter_for(model, optimizer, **options), config or BEMAConfig(), device=device)


class BEMA:
    """A running average of one model. Made by `attach`; every rank calls every method."""

    def __init__(
        self,
        adapter: Adapter,
        config: BEMAConfig,
        *,
        device: str | torch.device | None = None,
        step: int | None = None,
    ) -> None:
        """`step` is where t starts: by default at the engine's own count, or 0."""
        if any(id(module) in _attached for module in adapter.modules):
            raise UsageError("BEMA is already attached to this model. Call `detach()` on it first.")
        self.config = config
        self._detached_at: int | None = None
        average = Average(adapter, config, state_device(device), step)
        self._connection: _Connection | None = _Connection(average)
        adapter.connect(self._connection)
        _attached.update(dict.fromkeys(map(id, adapter.modules), self._connection))

    @property
    def step(self) -> int:
        """t: the optimizer steps applied so far."""
        return self._average.progress.step if self._detached_at is None else self._detached_at

    @property
    def state_bytes(self) -> int:
        """The memory that the average takes on this rank."""
        return sum(tensor.nbytes for tensor in (*self._average.ema, *self._average.theta0))

    @property
    def seconds(self) -> float:
        """The host time that the hook has added to this rank's optimizer steps."""
        return self._connected.seconds

    @contextmanager
    def swapped(self, weights: Weights = "bema") -> Iterator[None]:
        """Let the model compute with the "bema", "ema" or "live" weights inside a `with` block.

        Afterwards, even if the block raises, training goes on as if it had not run.
        """
        alpha = self._average.correction(weights)
        adapter, swap = self._average.adapter, self._connected.swap
        with leaving_no_trace(adapter.modules), adapter.preserving(), swap.showing(alpha):
            yield

    def copy_to(
        self, reference: Any, weights: Weights = "bema", *, adapter: str | None = None
    ) -> None:
        """Overwrite a reference model with what `export` would write. No rank gathers a model.

        Args:
            reference: A torch module (plain, DDP or FSDP2) or a DeepSpeed engine, with the
                trained model's names and shapes. It may be partitioned in any other way.
            weights: "bema", "ema" or "live".
            adapter: Copy only the trained PEFT adapter, into the adapter of this name.
                `reference` may then be the trained model itself.
        """
        source, alpha = self._average.adapter, self._average.correction(weights)
        with ranks.together(doing="Reading the weights"):
            destination = Destination(receiver_for(reference), adapter)
            pieces = self._pieces(alpha)
        destination.check(source.described, pieces, source.working())
        destination.fill(source.described, pieces)

    def export(
        self,
        path: str | os.PathLike[str],
        weights: Weights = "bema",
        *,
        tokenizer: Any = None,
        max_file_bytes: int = MAX_FILE_BYTES,
    ) -> None:
        """Write the weights as safetensors, in a folder that the model's own library loads.

        Args:
            path: A new folder, or an earlier export to replace. Only rank 0 writes to it.
            weights: "bema", "ema" or "live".
            tokenizer: Saved with the model. By default, the one beside its pretrained weights.
            max_file_bytes: A larger model is split into several files.
        """
        average, adapter = self._average, self._average.adapter
        alpha = average.correction(weights)
        with ranks.together(CheckpointError, f"Exporting to {path}"):
            trained = [shard.key for shards in adapter.shards for shard in shards]
            model_format = format_for(adapter.described, tokenizer, trained)
            pieces = [*model_format.with_copies(self._pieces(alpha))]
        record = {
            "weights": "live" if alpha is None else weights,
            "step": self.step,
            "bema": asdict(self.config),
        }
        export(Path(path), pieces, model_format, record, max_file_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this rank's share of the state to a folder that all ranks see."""
        self._connected.save(Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over a saved state, from any world size or layout. A failure changes nothing."""
        self._connected.refuse_in_swap("bema.load()")
        bema_state.Load(self._average, Path(path)).apply()

    def detach(self) -> None:
        """Stop averaging, free the state and leave the engine as it was."""
        if self._connection is not None:
            self._connection.refuse_in_swap("bema.detach()")
            adapter = self._average.adapter
            adapter.disconnect()
            for module in adapter.modules:
                _attached.pop(id(module), None)
            self._detached_at = self.step
            self._connection.release()
            self._connection = None

    def _pieces(self, alpha: float | None) -> list[Piece]:
        """This rank's part of every tensor of the model, with the trained ones read at `alpha`."""
        averaged = self._average.pieces(self._connected.swap.live_masters(), alpha)
        unaveraged = self._average.adapter.unaveraged()
        return [*map(assembly.finite, averaged), *(Piece.of(*pair) for pair in unaveraged)]

    @property
    def _connected(self) -> "_Connection":
        if self._connection is None:
            raise UsageError("This BEMA hook has been detached, and its state is gone.")
        return self._connection

    @property
    def _average(self) -> Average:
        return self._connected.average


class _Connection:
    """The hook as its engine sees it: an `adapter.Listener`."""

    def __init__(self, average: Average) -> None:
        self.average, self.swap = average, Swap(average)
        self.seconds = 0.0

    def before_step(self) -> None:
        self.refuse_in_swap("The optimizer's step")
        started = time.perf_counter()
        self.average.before_step()
        self.seconds += time.perf_counter() - started

    def after_step(self) -> None:
        started = time.perf_counter()
        self.average.after_step()
        self.seconds += time.perf_counter() - started

    def refuse_in_swap(self, action: str) -> None:
        self.swap.refuse(action)

    def live(self) -> AbstractContextManager[None]:
        return self.swap.showing(None)

    def save(self, folder: Path) -> None:
        bema_state.save(self.average, folder)

    @contextmanager
    def loading(self, folder: Path | None) -> Iterator[None]:
        self.refuse_in_swap("Loading a checkpoint")
        load = None
        if ranks.from_first(folder is not None and atomic.readable(folder).exists()):
            assert folder is not None
            load = bema_state.Load(self.average, folder)
        yield
        step = self.average.adapter.applied_steps()
        if load is not None and (load.engine_step is None or step in (None, load.engine_step)):
            load.apply()
            return
        found = "no BEMA state" if load is None else f"the BEMA state of step {load.engine_step}"
        self.average.progress = Progress(step or 0)
        warnings.warn(
            f"The load brought {found}, so the average starts again at step {step or 0}.",
            stacklevel=2,
        )

    def release(self) -> None:
        """Free the state, even if a wrapper that could not be removed still refers to it."""
        self.average.ema, self.average.theta0 = [], []
