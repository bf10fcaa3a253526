"""The hook for one call of `Trainer.train`, tied to that Trainer's checkpoints and evaluations."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from scale_bema import file_names
from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig, suited_update_freq
from scale_bema.averaging.placement import Offload
from scale_bema.engines.dispatch import adapter_for
from scale_bema.engines.torch import flat_parameters
from scale_bema.errors import UsageError
from scale_bema.hook import BEMA, exporting
from scale_bema.integrations.transformers import folders
from scale_bema.integrations.transformers.caller import TrainCall
from scale_bema.integrations.transformers.evaluation import Evaluation
from scale_bema.integrations.transformers.reference import ReferenceSync, SyncSchedule
from scale_bema.integrations.transformers.tuner import Tuner
from scale_bema.parallel import ranks
from scale_bema.sharding.names import named_tensors

_open: WeakSet["TrainerHook"] = WeakSet()


class TrainerHook:
    """Stays attached after training, for `trainer.evaluate()`, until the model trains again."""

    def __init__(
        self,
        call: TrainCall,
        averages: AverageSet,
        *,
        auto_update_freq: bool,
        device: str | torch.device | None,
        offload: Offload | None,
        schedule: SyncSchedule | None,
        evaluate: bool,
        **options: Any,
    ) -> None:
        trainer = self._trainer = call.trainer
        self._state, self._output_dir = trainer.state, call.output_dir
        _refuse_second_callback(trainer)
        settings = trainer.args
        self._saves_state = not settings.save_only_model or settings.load_best_model_at_end
        if self._saves_state and settings.save_strategy != "no":
            folders.check_shared(self._output_dir)
        self._adapter = adapter_for(trainer.model_wrapped, trainer.optimizer, **options)
        self._close_earlier_runs()
        exporting.check(
            self._adapter, trainer.processing_class, self._output_dir / file_names.BEMA_MODEL
        )
        self._reference = schedule and ReferenceSync(trainer, self._adapter, schedule)
        self._final_parameters: list[tuple[int, torch.Size]] | None = None
        self._tunes, self._bema_metrics = averages.keep_power, evaluate
        self._best_checkpoint: Path | None = None
        """The checkpoint that the model went back to at the end, unless it is the last step's."""
        self._closing_lines: list[str] = []
        saved = call.resumed_from and folders.find_state(call.resumed_from)
        self.bema = BEMA(
            self._adapter,
            self._suited(averages.main, saved) if auto_update_freq else averages.main,
            extra=averages.extra,
            offload=offload,
            device=device,
            step=self._state.global_step,
            keep_power=self._tunes,
        )
        _open.add(self)
        if call.resumed_from is not None:
            self._resume(call.resumed_from, saved)
        if averages.companion:
            _say(
                "BEMA: the power average for tuning adds 4 bytes for each trained weight, which "
                "tune=False saves."
            )
        # No event comes early enough: `on_save` follows the deletion of older checkpoints, and
        # `on_train_end` follows the load of the best one.
        self._intercept(trainer, "_save_checkpoint", self._save_checkpoint)
        self._intercept(trainer, "_load_best_model", self._load_best_model)
        if self._tunes:
            self._adapter.intercept(trainer.callback_handler, "on_train_end", self._on_train_end)
        evaluation = self._evaluation = Evaluation(trainer, self.bema)
        if evaluate:
            self._intercept(trainer, "evaluate", evaluation.evaluate)
            for event in ("on_log", "on_evaluate", "on_prediction_step"):
                self._adapter.intercept(trainer.callback_handler, event, getattr(evaluation, event))

    def after_step(self) -> None:
        if self._reference:
            self._reference.after_step(self.bema, self._state.global_step)

    def finish(self) -> None:
        self._export_last_step()
        if not self._tunes:
            return
        if self in _open and self._is_current():
            tuner = Tuner(
                self._trainer,
                self.bema,
                self._evaluation,
                self._output_dir,
                bema_metrics=self._bema_metrics,
            )
            self._closing_lines = tuner.ship(self._best_checkpoint)
        else:
            _say(
                f"Tuning was skipped: {self._state.best_model_checkpoint} has no averages to tune."
            )

    def close(self) -> None:
        self.bema.detach()
        _open.discard(self)

    def _suited(self, config: BEMAConfig, saved: Path | None) -> BEMAConfig:
        """`config` with an `update_freq` for this run. A resumed average must keep its own."""
        if saved:
            update_freq, why = folders.saved_update_freq(saved), "as before"
        else:
            steps = self._state.max_steps - max(config.update_after, self._state.global_step)
            update_freq, why = suited_update_freq(steps), f"chosen for {max(steps, 0)} steps"
        if config.method != "power":
            _say(f"BEMA: update_freq={update_freq}, {why}.")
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
            with folders.staged_into(self._output_dir / name) as staging:
                if not self._trainer.is_deepspeed_enabled:
                    self.bema.save(staging / file_names.CALLBACK_STATE)
                if self._reference:
                    self._reference.save(staging / file_names.CALLBACK_REFERENCE)
        return save(*args, **kwargs)

    def _load_best_model(self, load: Callable, *args: Any, **kwargs: Any) -> Any:
        """Export the last step's average, then go back to the best step together with the model."""
        self._export_last_step()
        last_step = self.bema.step
        result = load(*args, **kwargs)
        best = Path(self._state.best_model_checkpoint)
        if (state := folders.find_state(best)) is None:
            warnings.warn(f"{best} has no BEMA state, so no best average is written.", stacklevel=2)
            self.close()
            return result
        if not self._trainer.is_deepspeed_enabled:
            self.bema.load(state)
        self._export(file_names.BEST_BEMA_MODEL)
        self._best_checkpoint = None if self.bema.step == last_step else best
        return result

    def _on_train_end(self, event: Callable, *args: Any, **kwargs: Any) -> Any:
        """Print the advice after all callbacks, so that the progress bar does not bury it."""
        control = event(*args, **kwargs)
        while self._closing_lines:
            _say(self._closing_lines.pop(0))
        return control

    def _export_last_step(self) -> None:
        if self._final_parameters is None:
            self._export(file_names.BEMA_MODEL)
            self._final_parameters = _parameters(self._trainer.model)

    def _export(self, name: str) -> None:
        folders.move_foreign_folder(self._output_dir / name)
        self.bema.export(self._output_dir / name, tokenizer=self._trainer.processing_class)


def _say(line: str) -> None:
    """Print on rank 0. A console that lacks α or θ₀ must not end the run."""
    if ranks.rank() == 0:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)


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
    tensors = (
        model.parameters() if flat_parameters.is_used_in(model) else named_tensors(model).values()
    )
    parameters = (t for t in tensors if isinstance(t, nn.Parameter))
    return [(id(p), getattr(p, "ds_shape", p.shape)) for p in parameters]
