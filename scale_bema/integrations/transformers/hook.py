"""The hook for one call of `Trainer.train`, tied to that Trainer's checkpoints and evaluations."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from scale_bema import file_names
from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig, suited_update_freq
from scale_bema.averaging.placement import Offload
from scale_bema.checkpoint import atomic, store
from scale_bema.engines.dispatch import adapter_for
from scale_bema.engines.torch import fsdp1
from scale_bema.errors import CheckpointError, ScaleBemaError, UnsupportedError, UsageError
from scale_bema.export.model_format import format_for
from scale_bema.export.peft_adapter import adds_stop_tokens
from scale_bema.export.record import read_record
from scale_bema.file_names import AVERAGE_STATE, CALLBACK_REFERENCE, CALLBACK_STATE
from scale_bema.hook import BEMA, exporting, saved_state
from scale_bema.hook.finish import INTERRUPTED, HeldOut, claim, finish
from scale_bema.hook.reporting import say
from scale_bema.integrations.transformers.evaluation import Evaluation, optimizer_in_eval_mode
from scale_bema.integrations.transformers.held_out import held_out_of
from scale_bema.integrations.transformers.reference import ReferenceSync, SyncSchedule
from scale_bema.parallel import ranks
from scale_bema.sharding.names import named_tensors

# JOINED integrations.transformers.caller:
# Finding the Trainer that calls a callback.
#
# A callback is shown neither the Trainer, nor the wrapped model, nor the checkpoint that the run
# resumes from. A drop-in cannot ask the user for them, so they are read from the call stack.


class TrainCall(NamedTuple):
    """One call of `Trainer.train`."""

    trainer: Any
    resumed_from: Path | None
    output_dir: Path
    """Where its checkpoints go: in a hyperparameter search, the trial's own folder."""


def train_call(state: Any) -> TrainCall:
    """The call under way whose `TrainerState` is `state`."""
    frame = inspect.currentframe()
    while frame is not None:
        # Reading `f_locals` pins a frame's variables, so other frames are left alone.
        if "resume_from_checkpoint" in frame.f_code.co_varnames:
            variables = frame.f_locals
            trainer = variables.get("self")
            if isinstance(trainer, Trainer) and trainer.state is state:
                checkpoint = variables.get("resume_from_checkpoint")
                output_dir = trainer._get_output_dir(variables.get("trial"))
                return TrainCall(
                    trainer, Path(checkpoint) if checkpoint else None, Path(output_dir)
                )
        frame = frame.f_back
    raise UnsupportedError(
        "BEMACallback works inside `transformers.Trainer.train` only. In a loop of your own, use "
        "`scale_bema.attach(model, config, optimizer=optimizer)`."
    )


# JOINED integrations.transformers.folders:
# What the callback keeps in the Trainer's output folder, and where.


def save_into(checkpoint: Path, savers: Mapping[str, Callable[[Path], object]]) -> None:
    """Write the callback's folders, by name, out of sight, then move them into `checkpoint`.

    The Trainer resumes from its newest checkpoint folder, finished or not, so that folder must
    not appear while the state is still being written.
    """
    hidden = checkpoint.with_name(".bema-checkpoint")
    first, action = ranks.rank() == 0, f"Writing {checkpoint}"
    with ranks.raise_on_all_ranks(CheckpointError, action):
        for left_by_a_kill in {*hidden.glob("[!.]*"), *atomic.unfinished(hidden)} if first else ():
            atomic.remove(left_by_a_kill)
    for name, save in savers.items():
        save(hidden / f"{checkpoint.name}.{name}")
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if first:
            checkpoint.mkdir(parents=True, exist_ok=True)
            for name in (CALLBACK_STATE, CALLBACK_REFERENCE):
                if name in savers:
                    atomic.promote(hidden / f"{checkpoint.name}.{name}", checkpoint / name)
                else:  # from an earlier run to the same step
                    atomic.remove(checkpoint / name)
            with suppress(OSError):  # it is not there if nothing was saved
                hidden.rmdir()


def find_state(checkpoint: Path) -> Path | None:
    """The state in a checkpoint. A DeepSpeed engine has put it in its own tag folder."""
    found = None
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {checkpoint}"):
        if ranks.rank() == 0:
            places = [checkpoint / CALLBACK_STATE]
            if (latest := checkpoint / "latest").is_file():
                places.insert(0, checkpoint / latest.read_text().strip() / AVERAGE_STATE)
            found = next((place for place in places if place.is_dir()), None)
    return ranks.broadcast_object(found)


def saved_update_freq(state: Path) -> int:
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {state}"):
        averages, _ = saved_state.settings(store.Store(state, saved_state.KIND).meta)
    return averages.main.update_freq


# JOINED integrations.transformers.run:
# The hook for one call of `Trainer.train`, tied to that Trainer's checkpoints and evaluations.

_open: WeakSet["TrainerHook"] = WeakSet()


class TrainerHook:
    """Stays attached after training, for `trainer.evaluate()`, until the model trains again."""

    def __init__(
        self,
        call: TrainCall,
        averages: AverageSet,
        lock: ExitStack,
        *,
        auto_update_freq: bool,
        device: str | torch.device | None,
        offload: Offload | None,
        schedule: SyncSchedule | None,
        evaluate: bool,
        tune: bool,
        **options: Any,
    ) -> None:
        trainer = self._trainer = call.trainer
        self._state, self._output_dir, self._lock = trainer.state, call.output_dir, lock
        _refuse_second_callback(trainer)
        settings = trainer.args
        self._saves_state = not settings.save_only_model or settings.load_best_model_at_end
        if self._saves_state and settings.save_strategy != "no":
            atomic.check_shared(self._output_dir)
        self._adapter = adapter_for(trainer.model_wrapped, trainer.optimizer, **options)
        self._close_earlier_runs()
        exporting.check(
            self._adapter, trainer.processing_class, self._output_dir / file_names.BEMA_MODEL
        )
        self._reference = schedule and ReferenceSync(trainer, self._adapter, schedule)
        self._final_parameters: list[tuple[int, torch.Size]] | None = None
        self._tunes, self._bema_metrics = tune, evaluate
        self._closing_lines: list[str] = []
        saved = call.resumed_from and find_state(call.resumed_from)
        self.bema = BEMA(
            self._adapter,
            self._suited(averages.main, saved) if auto_update_freq else averages.main,
            extra=averages.extra,
            offload=offload,
            device=device,
            step=self._state.global_step,
        )
        _open.add(self)
        if call.resumed_from is not None:
            self._resume(call.resumed_from, saved)
        self._merges = _needs_merging(self._adapter.exported_model)
        claim(self.bema, self._output_dir / file_names.BEMA_MODEL)
        merged = self._output_dir / file_names.MERGED_MODEL
        if ranks.broadcast_object(self._merges or "run" in read_record(merged)):
            claim(self.bema, merged)
        # No event comes early enough: `on_save` follows the deletion of older checkpoints, and
        # `on_train_end` follows the load of the best one.
        self._intercept(trainer, "_save_checkpoint", self._save_checkpoint)
        self._intercept(trainer, "_load_best_model", self._load_best_model)
        self._adapter.intercept(trainer.callback_handler, "on_train_end", self._on_train_end)
        # No event follows an error. A Trainer without these methods stays locked until `close`.
        for name in ("_run_epoch", "_finalize_training"):
            if hasattr(trainer, name):
                self._adapter.intercept(trainer, name, partial(unlock_on_error, lock))
        evaluation = self._evaluation = Evaluation(trainer, self.bema)
        if evaluate:
            self._intercept(trainer, "evaluate", evaluation.evaluate)
            for event in ("on_log", "on_evaluate", "on_prediction_step"):
                self._adapter.intercept(trainer.callback_handler, event, getattr(evaluation, event))

    def after_step(self) -> None:
        if self._reference:
            self._reference.after_step(self.bema, self._state.global_step)

    def finish(self) -> None:
        """Write `bema/` from the step that the model holds, once."""
        if self._final_parameters is not None:
            return
        trainer, tokenizer = self._trainer, self._trainer.processing_class
        held_out: HeldOut | str = "the callback has tune=False"
        # TRL averages a schedule-free optimizer's weights as they are.
        with optimizer_in_eval_mode(trainer.optimizer) if self._tunes else nullcontext():
            if self._tunes:
                if ranks.world_size() > 1 and trainer.args.save_strategy == "no":
                    # An evaluation that fails on one rank ends the job, and nothing else is saved.
                    finish(self.bema, self._output_dir, INTERRUPTED, tokenizer=tokenizer)
                held_out = held_out_of(trainer, self._evaluation, bema_metrics=self._bema_metrics)
            merged = self._output_dir / file_names.MERGED_MODEL
            merge = partial(self.bema.export, merged, tokenizer=tokenizer, merge_adapter=True)
            verdict = finish(
                self.bema,
                self._output_dir,
                held_out,
                tokenizer=tokenizer,
                write_copies=merge if self._merges else None,
                ship=merged.name if self._merges else None,
            )
        self._closing_lines = verdict.lines(self._output_dir)
        self._final_parameters = _parameters(trainer.model)

    def close(self) -> None:
        self.bema.detach()
        self._lock.close()
        _open.discard(self)

    def _suited(self, config: BEMAConfig, saved: Path | None) -> BEMAConfig:
        """`config` with an `update_freq` for this run. A resumed average must keep its own."""
        if saved:
            update_freq, why = saved_update_freq(saved), "as before"
        else:
            steps = self._state.max_steps - max(config.update_after, self._state.global_step)
            update_freq, why = suited_update_freq(steps), f"chosen for {max(steps, 0)} steps"
        if config.uses("update_freq"):
            say(f"BEMA: update_freq={update_freq}, {why}.")
        return replace(config, update_freq=update_freq)

    def _close_earlier_runs(self) -> None:
        for run in list(_open):
            if run._trainer is self._trainer or run._adapter.modules == self._adapter.modules:
                run.close()

    def _is_current(self) -> bool:
        """False once the Trainer has started again, or its model was exchanged or rebuilt."""
        return self._trainer.state is self._state and (
            self._final_parameters is None
            or self._final_parameters == _parameters(self._trainer.model)
        )

    def _intercept(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        def while_current(method: Callable, *args: Any, **kwargs: Any) -> Any:
            if self._is_current():
                return wrapper(method, *args, **kwargs)
            self.close()
            return method(*args, **kwargs)

        self._adapter.intercept(owner, name, while_current)

    def _resume(self, checkpoint: Path, state: Path | None) -> None:
        if state is not None:
            self.bema.load(state)
        else:
            warnings.warn(
                f"{checkpoint} has no BEMA state, so the average starts again at step "
                f"{self._state.global_step}.",
                stacklevel=2,
            )
        if self._reference and ranks.broadcast_object(
            (checkpoint / file_names.CALLBACK_REFERENCE).is_dir()
        ):
            self._reference.load(checkpoint / file_names.CALLBACK_REFERENCE)

    def _save_checkpoint(self, save: Callable, *args: Any, **kwargs: Any) -> Any:
        """Save the average first, so that a checkpoint that the Trainer finishes is complete."""
        if self._saves_state:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self._state.global_step}"
            savers: dict[str, Callable[[Path], object]] = {}
            if not self._trainer.is_deepspeed_enabled:
                savers[file_names.CALLBACK_STATE] = self.bema.save
            if self._reference:
                savers[file_names.CALLBACK_REFERENCE] = self._reference.save
            save_into(self._output_dir / name, savers)
            # The Trainer saves none beside FSDP's shards, and `scale-bema export` needs it.
            tokenizer = self._trainer.processing_class
            with ranks.raise_on_all_ranks(CheckpointError, f"Writing {self._output_dir / name}"):
                if self._trainer.is_fsdp_enabled and tokenizer is not None and ranks.rank() == 0:
                    tokenizer.save_pretrained(self._output_dir / name)
        return save(*args, **kwargs)

    def _load_best_model(self, load: Callable, *args: Any, **kwargs: Any) -> Any:
        """Take the averages back to the best step with the model, so that `bema/` is of that."""
        best = Path(self._state.best_model_checkpoint)
        state = find_state(best)
        as_in_trl = self.bema.config.method == "bema" and not self._tunes
        if state is None or as_in_trl:
            self.finish()  # from the last step
        result = load(*args, **kwargs)
        if state is None:
            self._print_closing_lines()
            self.close()
        elif not self._trainer.is_deepspeed_enabled:
            self.bema.load(state)
        return result

    def _on_train_end(self, event: Callable, *args: Any, **kwargs: Any) -> Any:
        """Print the verdict after all callbacks, so that the progress bar does not bury it."""
        control = event(*args, **kwargs)
        self._lock.close()
        self._print_closing_lines()
        return control

    def _print_closing_lines(self) -> None:
        say(*self._closing_lines)
        self._closing_lines = []


def unlock_on_error(lock: ExitStack, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """A notebook lives on after an interrupted `train()`, and must not keep other jobs out."""
    try:
        return function(*args, **kwargs)
    except BaseException:
        lock.close()
        raise


def _needs_merging(model: Any) -> bool:
    """Only a whole model stops at tokens that its base does not. Rank 0 has the base's files."""
    if not ranks.broadcast_object(adds_stop_tokens(model)):
        return False
    try:
        format_for(model, merge_adapter=True)
    except ScaleBemaError as error:  # such as for a quantised base
        say(f"BEMA: {error} For its stop tokens, give `generate` the generation config in bema/.")
        return False
    return True


def _refuse_second_callback(trainer: Any) -> None:
    """Callbacks are compared by class name, so that TRL's counts too."""
    kinds = [type(callback).__mro__ for callback in trainer.callback_handler.callbacks]
    if sum(any(cls.__name__ == "BEMACallback" for cls in kind) for kind in kinds) > 1:
        raise UsageError(
            "This Trainer has two BEMACallbacks, which would write to the same folders. Remove one."
        )


def _parameters(model: nn.Module) -> list[tuple[int, torch.Size]]:
    """Each one's identity and whole shape, which ZeRO-3 keeps in `ds_shape`."""
    # FSDP1's `state_dict` would gather the model into new tensors.
    tensors = model.parameters() if fsdp1.is_used_in(model) else named_tensors(model).values()
    parameters = (t for t in tensors if isinstance(t, nn.Parameter))
    return [(id(p), getattr(p, "ds_shape", p.shape)) for p in parameters]
