"""`attach`, and the `BEMA` object that it returns."""

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO, TypeVar, cast, overload

import torch

from scale_bema.averaging.average_set import AverageSet, Choice, Fit, Progress
from scale_bema.averaging.config import BEMAConfig, suited_update_freq
from scale_bema.averaging.placement import Offload, StatePlacement
from scale_bema.averaging.state import AverageState
from scale_bema.checkpoint import local_parts
from scale_bema.engines.dispatch import adapter_for, reference_adapter_for
from scale_bema.errors import InputError, UsageError
from scale_bema.export.writer import MAX_FILE_BYTES
from scale_bema.hook import exporting, saved_state, state_dict, tuning
from scale_bema.hook.listener import EngineListener, is_attached
from scale_bema.hook.reference import ReferenceWriter
from scale_bema.hook.reporting import say
from scale_bema.parallel import ranks
from scale_bema.sharding.adapter import Adapter

_Method = TypeVar("_Method", bound=Callable[..., Any])


def attach(
    model: Any,
    config: BEMAConfig | None = None,
    *,
    optimizer: Any = None,
    extra: Mapping[str, BEMAConfig] | None = None,
    offload: Offload | None = None,
    device: str | torch.device | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    step: int | None = None,
    **options: Any,
) -> "BEMA":
    """Start averaging a model's weights. Every rank calls it, and the loop stays as it is.

    Args:
        model: A DeepSpeed engine, Megatron-Core model chunks, a torch module (plain, DDP or FSDP),
            or an `Adapter` that was already built for one of them.
        config: BEMA's settings.
        optimizer: The optimizer that trains `model`. A DeepSpeed engine has its own.
        extra: More averages of the same run, by name. They share θ₀ with the main one.
        offload: What to keep in pinned host memory instead of beside the weights: "theta0",
            which only reads need, or "all" of the state.
        device: Where to keep the state instead of beside the weights, as in TRL's callback. With
            "cpu", the often updated power average still moves to the GPU if that has room.
        process_group: The ranks that train, if the job has others. Only these then call `attach`
            and the methods.
        step: The optimizer steps made so far, from a caller that restores the average itself.
            By default the engine is asked, and a state in the checkpoint that it loaded is found.
        options: Settings that only one engine has.
    """
    if config is not None and not isinstance(config, BEMAConfig):
        raise InputError(
            f"The second argument of attach is a BEMAConfig, not a {type(config).__name__}. "
            f"Pass an optimizer as `optimizer=`, and more averages as `extra=`."
        )
    if step is not None and not (isinstance(step, int) and step >= 0):
        raise InputError(f"step counts optimizer steps from 0 up, and cannot be {step!r}.")
    if isinstance(model, Adapter):
        if optimizer is not None or process_group is not None or options:
            raise InputError("An Adapter already has its optimizer, process group and options.")
        adapter = model
    else:
        ranks.check_member(process_group)
        # A callback may already have narrowed the ranks, as Lightning's does for one device.
        with ranks.use_process_group(process_group or ranks.group()):
            adapter = adapter_for(model, optimizer, **options)

    with ranks.use_process_group(adapter.process_group):
        if is_attached(adapter):
            raise UsageError("BEMA is already attached to this model. Call `detach()` on it first.")
        layers = (layer for module in adapter.modules for layer in module.modules())
        is_peft = any(vars(layer).get("peft_config") for layer in layers)
        averages = AverageSet(config or BEMAConfig(), {} if extra is None else extra, is_peft)
        average = AverageState(adapter, averages, StatePlacement(offload, device), step)
        listener = EngineListener(average, sharded=state_dict.is_sharded(adapter.shards))
        if adapter.masters_hidden_by and ranks.rank() == 0:
            warnings.warn(
                f"BEMA cannot reach the master weights under {adapter.masters_hidden_by}, so it "
                f"averages the weights that the model computes with, in fp32.",
                stacklevel=2,
            )
        if step is None:
            listener.find_saved_state()
    return BEMA(listener)


def with_auto_update_freq(
    config: BEMAConfig,
    *,
    step: int,
    last_step: int,
    saved: int | None,
    file: TextIO | None = None,
) -> BEMAConfig:
    """`config` with the frequency that `update_freq="auto"` means, which rank 0 prints to `file`.

    Args:
        step: The optimizer steps made so far.
        last_step: The step at which the run is to end.
        saved: The `update_freq` of the state that the run resumes. Its average must keep that.
    """
    if saved is not None:
        update_freq, why = saved, "as before"
    else:
        steps = max(0, last_step - max(config.update_after, step))
        update_freq, why = suited_update_freq(steps), f"chosen for {steps} steps"
    if config.uses("update_freq"):
        say(f"BEMA: update_freq={update_freq}, {why}.", file=file)
    return replace(config, update_freq=update_freq)


def _collective(method: _Method) -> _Method:
    """Keep a method's collectives among the ranks that train."""

    @functools.wraps(method)
    def among_ranks(self: "BEMA", *args: Any, **kwargs: Any) -> Any:
        with ranks.use_process_group(self.process_group):
            return method(self, *args, **kwargs)

    return cast(_Method, among_ranks)


class BEMA:
    """A running average of one model. Made by `attach`; every rank calls every method."""

    def __init__(self, listener: EngineListener) -> None:
        self.averages = listener.average.averages
        self.config = self.averages.main
        self.sharded = listener.sharded
        """Whether a rank's `state_dict` is only a part of the state."""
        self._listener: EngineListener | None = listener
        self._detached_at: int | None = None

    @property
    def step(self) -> int:
        """t: the optimizer steps applied so far."""
        return self._average.progress.step if self._detached_at is None else self._detached_at

    @property
    def progress(self) -> Progress:
        return self._average.progress

    @property
    def state_bytes(self) -> int:
        """The memory that the average takes on this rank."""
        weights = chain(*self._average.state.values())
        return sum(tensor.nbytes for tensor in weights) + self._average.statistics.nbytes

    @property
    def seconds(self) -> float:
        """The host time that the hook has added to this rank's optimizer steps."""
        return self._require_listener().seconds

    @property
    def adapter(self) -> Adapter:
        return self._require_listener().average.adapter

    @property
    def process_group(self) -> "torch.distributed.ProcessGroup | None":
        return self.adapter.process_group

    @contextmanager
    def swapped(
        self,
        weights: str | Choice = "bema",
        *,
        alpha: float | None = None,
        shrink: float | None = None,
        average: str | None = None,
    ) -> Iterator[None]:
        """Let the model compute with other weights inside a `with` block.

        Afterwards, even if the block raises, training goes on as if it had not run.

        Args:
            weights: "bema" is the mix that `tune` fitted at this step, or else the method's own
                average, which under "auto" is the power average. Others go by name: "standard"
                BEMA, "ema", "power" and "live".
            alpha: Read standard BEMA with this α in place of the schedule's. It may be negative.
            shrink: Move a power average this share of the way to θ₀.
            average: The name of an extra average to read.
        """
        choice = Choice.of(weights, average=average, alpha=alpha, shrink=shrink)
        # A rank that holds the whole state may swap alone, as when only rank 0 evaluates.
        with ranks.use_process_group(self.process_group if self.sharded else ranks.SELF):
            self.listener.verify()
        with self.listener.swap.evaluating(choice):
            yield

    @_collective
    def tune(
        self, evaluate: Callable[[], Any], *, maximize: bool = False, probes: int = tuning.PROBES
    ) -> tuning.Tuning:
        """Fit the mix of the averages, the live weights and θ₀ that scores best.

        Until the next optimizer step, `swapped`, `export` and the other reads then give that mix.

        Args:
            evaluate: Called inside a swap for each candidate, and returns a number. The numbers
                of the ranks are averaged; a rank that has none returns None.
            maximize: Whether a larger number is better.
            probes: The most evaluations after the first, fixed ones, of which "auto" has 12.
        """
        self.listener.verify()
        self._average.blend(Choice())  # warns if there is nothing to tune yet
        search = tuning.Search(self.averages, self.progress, probes)
        with self.listener.swap.evaluating_in_turn() as swapped:

            def score(choice: Choice) -> Any:
                with swapped(choice):
                    return evaluate()

            found = search.run(score, maximize=maximize)
        self.progress.fit = Fit(self.step, found.best)
        return found

    @_collective
    def copy_to(
        self, reference: Any, weights: str | Choice = "bema", *, adapter: str | None = None
    ) -> None:
        """Overwrite a reference model with what `export` would write. No rank gathers a model.

        Args:
            reference: A torch module (plain, DDP or FSDP) or a DeepSpeed engine, with the
                trained model's names and shapes. It may be partitioned in any other way.
            weights: As for `swapped`.
            adapter: Copy only the trained PEFT adapter, into the adapter of this name.
                `reference` may then be the trained model itself.
        """
        source = self.adapter
        with exporting.reading(self.listener):
            with ranks.raise_on_all_ranks(action="Reading the weights"):
                destination = ReferenceWriter(reference_adapter_for(reference), adapter)
                pieces = exporting.pieces(self.listener, Choice.of(weights))
            destination.check(source.exported_model, pieces, source.working())
            destination.fill(source.exported_model, pieces)

    @_collective
    def export(
        self,
        path: str | os.PathLike[str],
        weights: str | Choice = "bema",
        *,
        alpha: float | None = None,
        shrink: float | None = None,
        average: str | None = None,
        tokenizer: Any = None,
        max_file_bytes: int = MAX_FILE_BYTES,
        dtype: torch.dtype | None = None,
        merge_adapter: bool = False,
    ) -> None:
        """Write the weights as safetensors, in a folder that the model's own library loads.

        Args:
            path: A new folder, or an earlier export to replace. Only rank 0 has to see it.
            weights, alpha, shrink, average: As for `swapped`.
            tokenizer: Saved with the model. By default, the one beside its pretrained weights.
            max_file_bytes: A larger model is split into several files.
            dtype: Of the floating-point tensors, in place of the model's.
            merge_adapter: Write a PEFT model's base model, with the adapter merged into it.
        """
        choice = Choice.of(weights, average=average, alpha=alpha, shrink=shrink)
        options = {"tokenizer": tokenizer, "dtype": dtype, "merge_adapter": merge_adapter}
        exporting.export(self.listener, Path(path), choice, max_file_bytes, **options)

    @_collective
    def named_tensors(
        self,
        weights: str | Choice = "bema",
        *,
        alpha: float | None = None,
        shrink: float | None = None,
        average: str | None = None,
        dtype: torch.dtype | None = None,
        merge_adapter: bool = False,
    ) -> exporting.TensorStream:
        """Yield the names and whole tensors that `export` would write, on every rank.

        Each tensor takes collectives, so all ranks must run the loop, and leave it at the same one.
        The result's `specs` has all names, shapes and dtypes before any tensor is gathered.
        """
        choice = Choice.of(weights, average=average, alpha=alpha, shrink=shrink)
        return exporting.named_tensors(
            lambda: self.listener, choice, dtype=dtype, merge_adapter=merge_adapter
        )

    @overload
    def save(self, path: str | os.PathLike[str], *, blocking: Literal[False]) -> Future[None]: ...
    @overload
    def save(
        self, path: str | os.PathLike[str], *, blocking: bool = ...
    ) -> Future[None] | None: ...
    @_collective
    def save(self, path: str | os.PathLike[str], *, blocking: bool = True) -> Future[None] | None:
        """Write this rank's share of the state to a folder that all ranks see.

        Args:
            path: A new folder, or an earlier state to replace. It appears only when complete.
            blocking: If False, copy the state to host memory and write it in the background.
                The future's `result()` waits for that, and raises its error. Otherwise the next
                `save`, `load` or `detach` does both.
        """
        future = self.listener.save(Path(path), blocking=blocking)
        return None if blocking else future

    @_collective
    def load(self, path: str | os.PathLike[str]) -> None:
        """Take over a saved state, from any world size or layout. A refusal changes nothing."""
        self.listener.refuse_in_swap("bema.load()")
        self.listener.saver.wait()
        saved_state.PendingState.from_folder(self._average, Path(path)).apply()

    def state_dict(self) -> dict[str, Any]:
        """Views of this rank's share of the state. It is gathered only for savers that need all."""
        listener = self.listener
        if not listener.in_swap:
            listener.verify_locally()
        state = state_dict.build(self._average, listener.swap.live_masters(), sharded=self.sharded)
        return local_parts.for_caller(state, self.process_group) if self.sharded else state

    @_collective
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state_dict` that holds at least this rank's share."""
        self.listener.refuse_in_swap("bema.load_state_dict()")
        state_dict.load(self._average, state)

    def restart(self) -> None:
        """Forget the average, and start a new one at the weights that the next step finds."""
        self.listener.refuse_in_swap("bema.restart()")
        self._average.restart(Progress(self.step))

    def detach(self) -> None:
        """Stop averaging, free the state and leave the engine as it was."""
        if self._listener is not None:
            self._listener.refuse_in_swap("bema.detach()")
            self._listener.saver.close()
            self.adapter.on_disconnect.close()
            self._detached_at = self.step
            self._average.release()
            self._listener = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "BEMA":
        """The copy averages the copies of the model and the optimizer."""
        twin = memo[id(self)] = copy.copy(self)
        if self._listener is not None:
            adapter = self._average.adapter
            alone = id(adapter.modules[0]) not in memo
            if adapter.process_group is not None:  # which cannot be copied
                memo[id(adapter.process_group)] = adapter.process_group
            twin._listener = copy.deepcopy(self._listener, memo)
            twin._listener.swap.copied_without_model = alone
        return twin

    @property
    def listener(self) -> EngineListener:
        """Internal, for callbacks. It first counts all pending steps, which may wait for a GPU."""
        listener = self._require_listener()
        listener.catch_up()
        return listener

    @property
    def _average(self) -> AverageState:
        return self.listener.average

    def _require_listener(self) -> EngineListener:
        if self._listener is None:
            raise UsageError("This BEMA hook has been detached, and its state is gone.")
        return self._listener
