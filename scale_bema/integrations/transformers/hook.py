"""The hook for one call of `Trainer.train`, tied to that Trainer's checkpoints and evaluations.

The Trainer's events come too late for some of this, so a few of its methods are wrapped as well.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.placement import Offload
from scale_bema.checkpoint import atomic
from scale_bema.engines.dispatch import adapter_for
from scale_bema.engines.torch import fsdp1
from scale_bema.errors import CheckpointError, ScaleBemaError, UsageError
from scale_bema.export.model_format import format_for
from scale_bema.export.peft_adapter import adds_stop_tokens
from scale_bema.export.record import read_record
from scale_bema.file_names import (
    AVERAGE_STATE,
    BEMA_MODEL,
    CALLBACK_REFERENCE,
    CALLBACK_STATE,
    MERGED_MODEL,
)
from scale_bema.hook import attach, exporting, saved_state
from scale_bema.hook.bema import with_auto_update_freq
from scale_bema.hook.finish import HeldOut, claim_outputs, finish
from scale_bema.hook.reporting import say
from scale_bema.integrations.common import held_out_for_tuning
from scale_bema.integrations.transformers.evaluation import Evaluation
from scale_bema.integrations.transformers.held_out import held_out_of
from scale_bema.integrations.transformers.reference import ReferenceSync, SyncSchedule
from scale_bema.parallel import ranks
from scale_bema.sharding.names import named_tensors

_open: WeakSet["TrainerHook"] = WeakSet()
"""The hooks that are still attached, of all callbacks. A model takes only one at a time."""


class TrainCall(NamedTuple):
    """One call of `Trainer.train`."""

    trainer: Any
    resumed_from: Path | None
    output_dir: Path
    """Where its checkpoints go: in a hyperparameter search, the trial's own folder."""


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
        shard_state: bool,
        schedule: SyncSchedule | None,
        evaluate: bool,
        tune: bool,
    ) -> None:
        trainer = self._trainer = call.trainer
        self._state, self._output_dir, self._lock = trainer.state, call.output_dir, lock
        self._tunes, self._evaluates = tune, evaluate
        self._final_parameters: list[tuple[int, torch.Size]] | None = None
        """Set once `bema/` is written. It tells whether the model is still the trained one."""
        self._closing_lines: list[str] = []
        settings = trainer.args
        self._saves_state = not settings.save_only_model or settings.load_best_model_at_end

        # Whatever would fail at a checkpoint or at the end fails now, before anything is attached.
        _refuse_second_callback(trainer)
        if self._saves_state and settings.save_strategy != "no":
            atomic.check_shared(self._output_dir)
        options = {"shard_state": True} if shard_state else {}  # which only DDP's adapter takes
        adapter = self._adapter = adapter_for(trainer.model_wrapped, trainer.optimizer, **options)
        for earlier in list(_open):
            if earlier._trainer is trainer or earlier._adapter.modules == adapter.modules:
                earlier.close()
        exporting.check(adapter, trainer.processing_class, self._output_dir / BEMA_MODEL)
        self._reference = schedule and ReferenceSync(trainer, adapter, schedule)

        config, step = averages.main, self._state.global_step
        saved = call.resumed_from and _find_state(call.resumed_from)
        if auto_update_freq:
            config = with_auto_update_freq(
                config,
                step=step,
                last_step=self._state.max_steps,
                saved=saved_state.averages_in(saved).main.update_freq if saved else None,
            )
        self.bema = attach(
            adapter, config, extra=averages.extra, offload=offload, device=device, step=step
        )
        _open.add(self)
        if call.resumed_from is not None:
            self._resume(call.resumed_from, saved)

        self._merges = _needs_merging(adapter.exported_model)
        claim_outputs(self.bema, self._output_dir / BEMA_MODEL)
        merged = self._output_dir / MERGED_MODEL
        if ranks.broadcast_object(self._merges or "run" in read_record(merged)):
            claim_outputs(self.bema, merged)
        self._evaluation = Evaluation(trainer, self.bema)
        self._wrap_trainer()

    def _wrap_trainer(self) -> None:
        """Detaching the hook takes all these wrappers off again."""
        trainer, intercept = self._trainer, self._adapter.intercept
        # No event comes early enough: `on_save` follows the deletion of older checkpoints, and
        # `on_train_end` follows the load of the best one.
        intercept(trainer, "_save_checkpoint", partial(self._if_current, self._save_checkpoint))
        intercept(trainer, "_load_best_model", partial(self._if_current, self._load_best_model))
        intercept(trainer.callback_handler, "on_train_end", self._on_train_end)
        # No event follows an error. A Trainer without these methods stays locked until `close`.
        for name in ("_run_epoch", "_finalize_training"):
            if hasattr(trainer, name):
                intercept(trainer, name, partial(unlock_on_error, self._lock))
        if self._evaluates:
            intercept(trainer, "evaluate", partial(self._if_current, self._evaluation.evaluate))
            for event in ("on_log", "on_evaluate", "on_prediction_step"):
                intercept(trainer.callback_handler, event, getattr(self._evaluation, event))

    def after_step(self) -> None:
        if self._reference:
            self._reference.after_step(self.bema, self._state.global_step)

    def finish(self) -> None:
        """Write `bema/` from the step that the model holds, once."""
        if self._final_parameters is not None:
            return
        trainer, tokenizer = self._trainer, self._trainer.processing_class
        merged = self._output_dir / MERGED_MODEL
        merge = partial(self.bema.export, merged, tokenizer=tokenizer, merge_adapter=True)
        held_out: HeldOut | str = "the callback has tune=False"
        # Without tuning, a schedule-free optimizer's weights are read as they are, as TRL does.
        with _optimizer_in_eval_mode(trainer.optimizer) if self._tunes else nullcontext():
            if self._tunes:
                held_out = held_out_for_tuning(
                    self.bema,
                    self._output_dir,
                    partial(held_out_of, trainer, self._evaluation, bema_metrics=self._evaluates),
                    has_checkpoints=trainer.args.save_strategy != "no",
                    tokenizer=tokenizer,
                )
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

    def _if_current(self, wrapper: Callable, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Detach instead, if the Trainer has started again or its model was exchanged."""
        is_current = self._trainer.state is self._state and (
            self._final_parameters is None
            or self._final_parameters == _parameters(self._trainer.model)
        )
        if is_current:
            return wrapper(method, *args, **kwargs)
        self.close()
        return method(*args, **kwargs)

    def _resume(self, checkpoint: Path, state: Path | None) -> None:
        if state is not None:
            self.bema.load(state)
        else:
            warnings.warn(
                f"{checkpoint} has no BEMA state, so the average starts again at step "
                f"{self._state.global_step}.",
                stacklevel=2,
            )
        reference = checkpoint / CALLBACK_REFERENCE
        if self._reference and ranks.broadcast_object(reference.is_dir()):
            self._reference.load(reference)

    def _save_checkpoint(self, save: Callable, *args: Any, **kwargs: Any) -> Any:
        """Save the average first, so that a checkpoint that the Trainer finishes is complete."""
        if self._saves_state:
            checkpoint = self._output_dir / f"{PREFIX_CHECKPOINT_DIR}-{self._state.global_step}"
            savers: dict[str, Callable[[Path], object]] = {}
            if not self._trainer.is_deepspeed_enabled:  # the engine's own checkpoint has the state
                savers[CALLBACK_STATE] = self.bema.save
            if self._reference:
                savers[CALLBACK_REFERENCE] = self._reference.save
            _save_into(checkpoint, savers)
            # The Trainer saves no tokenizer beside FSDP's shards, and `scale-bema export` needs it.
            tokenizer = self._trainer.processing_class
            with ranks.raise_on_all_ranks(CheckpointError, f"Writing {checkpoint}"):
                if self._trainer.is_fsdp_enabled and tokenizer is not None and ranks.rank() == 0:
                    tokenizer.save_pretrained(checkpoint)
        return save(*args, **kwargs)

    def _load_best_model(self, load: Callable, *args: Any, **kwargs: Any) -> Any:
        """Take the averages back to the best step with the model, so that `bema/` is of that."""
        best = Path(self._state.best_model_checkpoint)
        state = _find_state(best)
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


def _save_into(checkpoint: Path, savers: Mapping[str, Callable[[Path], object]]) -> None:
    """Write the callback's folders, by name, out of sight, then move them into `checkpoint`.

    The Trainer resumes from its newest checkpoint folder, finished or not, so that folder must
    not appear while the state is still being written.
    """
    hidden = checkpoint.with_name(".bema-checkpoint")
    action = f"Writing {checkpoint}"
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if ranks.rank() == 0:
            for left_by_a_kill in {*hidden.glob("[!.]*"), *atomic.unfinished(hidden)}:
                atomic.remove(left_by_a_kill)
    for name, save in savers.items():
        save(hidden / f"{checkpoint.name}.{name}")
    with ranks.raise_on_all_ranks(CheckpointError, action):
        if ranks.rank() == 0:
            checkpoint.mkdir(parents=True, exist_ok=True)
            for name in (CALLBACK_STATE, CALLBACK_REFERENCE):
                if name in savers:
                    atomic.promote(hidden / f"{checkpoint.name}.{name}", checkpoint / name)
                else:  # from an earlier run to the same step
                    atomic.remove(checkpoint / name)
            with suppress(OSError):  # it is not there if nothing was saved
                hidden.rmdir()


def _find_state(checkpoint: Path) -> Path | None:
    """The state in a checkpoint. A DeepSpeed engine has put it in its own tag folder."""
    found = None
    with ranks.raise_on_all_ranks(CheckpointError, f"Reading {checkpoint}"):
        if ranks.rank() == 0:
            places = [checkpoint / CALLBACK_STATE]
            if (latest := checkpoint / "latest").is_file():
                places.insert(0, checkpoint / latest.read_text().strip() / AVERAGE_STATE)
            found = next((place for place in places if place.is_dir()), None)
    return ranks.broadcast_object(found)


@contextmanager
def _optimizer_in_eval_mode(optimizer: Any) -> Iterator[None]:
    """A schedule-free optimizer keeps other weights in the model for evaluation than for steps."""
    training = any(group.get("train_mode") for group in optimizer.param_groups)
    if training:
        optimizer.eval()
    try:
        yield
    finally:
        if training:
            optimizer.train()


def _needs_merging(model: Any) -> bool:
    """Whether to ship a PEFT adapter merged, since it cannot carry stop tokens of its own.

    Rank 0 decides, because only that rank is sure to have the base model's files.
    """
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
