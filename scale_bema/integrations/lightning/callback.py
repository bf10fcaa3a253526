"""The callback that users put in `Trainer(callbacks=[...])`."""

import functools
import math
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from scale_bema.averaging.average_set import AverageSet, Choice
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.placement import Offload
from scale_bema.checkpoint import atomic
from scale_bema.checkpoint.claim import locked
from scale_bema.errors import CheckpointError, InputError, UsageError
from scale_bema.export.earlier_outputs import check_target
from scale_bema.file_names import BEMA_MODEL
from scale_bema.hook import BEMA, exporting
from scale_bema.hook.bema import with_auto_update_freq
from scale_bema.hook.finish import HeldOut, claim_outputs, finish
from scale_bema.hook.reporting import heartbeat, say
from scale_bema.integrations.common import check_arguments, held_out_for_tuning
from scale_bema.integrations.lightning.held_out import Metric, held_out_of, named_metric
from scale_bema.integrations.lightning.hook import ModuleHook, close_hooks_of
from scale_bema.parallel import ranks

_REWRAPPING_STRATEGIES = ("deepspeed", "fsdp")
"""These partition the module anew for each call of the Trainer, and without masters outside fit."""


class BEMACallback(Callback):
    """Averages the weights during `fit`, validates on the average, and ships it in `bema/`.

    Args:
        update_freq: "auto" suits it to the run's length. A resumed run keeps the saved one.
        evaluate: The weights that validation, test and prediction see, as for `BEMA.swapped`.
            True means its default, and False the live weights.
        tune: At the end, fit the weights to ship on part of the validation data, and test them on
            another.
        monitor: The logged metric to tune by. By default that of the Trainer's ModelCheckpoint
            or EarlyStopping, else the loss.
        mode: Whether `monitor` is best at its "min" or its "max". By default as in the callback
            that monitors it too, or "min" for a loss.
        output_dir: Where `bema/` goes. By default the Trainer's `log_dir`.
        device: Where each rank keeps its share of the state. None means beside the weights. With
            "cpu", the often updated power average still goes there if the GPU has room.
        shard_state: Under DDP, split the state across the ranks instead of copying it to each.
        extra, offload: As in `attach`. `offload` takes the place of `device="cpu"`.
        settings: The other fields of `BEMAConfig`, such as `method` and `update_after`.
    """

    def __init__(
        self,
        update_freq: int | Literal["auto"] = "auto",
        *,
        evaluate: str | bool = True,
        tune: bool = True,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        device: str | torch.device | None = "cpu",
        shard_state: bool = False,
        extra: Mapping[str, BEMAConfig] | None = None,
        offload: Offload | None = None,
        **settings: Any,
    ) -> None:
        self._auto = update_freq == "auto"
        steps = BEMAConfig.update_freq if update_freq == "auto" else update_freq
        config = BEMAConfig(update_freq=steps, **settings)
        if mode not in ("min", "max", None):
            raise InputError(f'mode is "min" or "max", not {mode!r}.')
        if mode == "max" and monitor is None:
            raise InputError('mode is "max", which needs `monitor` to name the metric.')
        self._averages = AverageSet(config, {} if extra is None else extra)
        if isinstance(evaluate, bool):
            evaluate = "bema" if evaluate else "live"
        self._evaluated = Choice(evaluate)
        check_arguments(
            self._averages, tune=tune, offload=offload, device=device, evaluate=evaluate
        )
        self._options: dict[str, Any] = {
            "device": device,
            "offload": offload,
            "shard_state": shard_state,
        }
        self._tune, self._monitor, self._mode = tune, monitor, mode
        self._metric: Metric | None = None
        self._output_dir = output_dir
        self._folder: Path | None = None
        """Where this fit writes `bema/`. None in a `fast_dev_run`."""
        self._hook: ModuleHook | None = None
        self._loaded: dict[str, Any] | None = None
        """The state in the checkpoint that Lightning has just read."""
        self._carried: dict[str, Any] | None = None
        """The state that a Trainer's last fit hands to its next one."""

    @property
    def bema(self) -> BEMA:
        """The hook of the current or last call of the Trainer, for `swapped` and `export`."""
        if self._hook is None:
            raise UsageError(
                "BEMACallback has no average in this process until it has trained here, or a "
                "checkpoint with one was given as `ckpt_path`."
            )
        return self._hook.bema

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Decide what becomes of the hook that an earlier call of a Trainer left attached."""
        hook, self._loaded, self._carried = self._hook, None, None
        with _among_ranks_of(trainer):
            is_current = hook is not None and hook.still_follows(pl_module)
            if stage == "fit":
                _refuse_other_averaging(trainer)
                if self._monitor:
                    self._metric = named_metric(trainer, self._monitor, self._mode)
                if hook and is_current and hook.trainer is trainer:  # a second fit goes on
                    self._carried = hook.header() | {"state": hook.bema.state_dict()}
                trial = trainer.fast_dev_run  # type: ignore[attr-defined]
                self._folder = None if trial else self._checked_folder(trainer)
                close_hooks_of(pl_module)
            if stage == "fit" or not is_current or _rewraps(trainer):
                self._close()
        # No event follows the restore of a checkpoint, and a finished run that is resumed has
        # neither `on_train_start` nor `on_train_end`. So the Trainer's whole loop is wrapped.
        vars(trainer)["_run_stage"] = functools.partial(self._run_stage, trainer)

    def state_dict(self) -> dict[str, Any]:
        return self._hook.state_for_checkpoint() if self._hook and self._hook.is_open else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A new average starts only here, where the run's length is known."""
        if self._hook is None:
            self._attach(trainer, None)
        if trainer.enable_validation:
            _say(f'BEMA: validation sees the "{self._seen_by(trainer).weights}" weights.')

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._hook:
            self._hook.swap_in(self._seen_by(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning calls ModelCheckpoint after this."""
        if self._hook:
            self._hook.swap_out(monitored=_is_monitored(trainer) and not trainer.sanity_checking)

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def _seen_by(self, trainer: Trainer) -> Choice:
        """The weights to validate on.

        A score that ModelCheckpoint monitors must be of the weights in its checkpoint, and a
        sharded checkpoint always holds the live ones.
        """
        sharded = _rewraps(trainer) or hasattr(trainer.strategy, "_save_distributed_checkpoint")
        return Choice("live") if sharded and _is_monitored(trainer) else self._evaluated

    def _run_stage(self, trainer: Trainer) -> Any:
        """Surround the loop of `fit`, `validate`, `test` or `predict`."""
        del trainer._run_stage  # which uncovers the Trainer's own
        folder = self._folder if trainer.state.fn == "fit" else None
        with _among_ranks_of(trainer), locked(folder) if folder else nullcontext():
            self._restore(trainer)
            try:
                result = trainer._run_stage()
                if self._hook and folder:
                    self._ship(self._hook, folder)
                return result
            finally:
                if self._hook:
                    self._hook.after_stage()

    def _restore(self, trainer: Trainer) -> None:
        """Attach with the state from `ckpt_path` or from the last fit, or say why there is none."""
        fitting, checkpoint = trainer.state.fn == "fit", trainer.ckpt_path
        saved = self._loaded if checkpoint else self._carried
        self._loaded = self._carried = None
        if checkpoint:
            self._close()
        if not fitting and _rewraps(trainer):
            _say("BEMA: under this strategy only `fit` has the average. No swap is made.")
        elif saved and "live" in saved and _rewraps(trainer):
            raise CheckpointError(
                f"{checkpoint} holds an average in place of the live weights, which this strategy "
                f"cannot put back. Resume it on one device, or under DDP or ModelParallelStrategy."
            )
        elif saved:
            self._attach(trainer, saved)
        elif checkpoint and (trainer.global_step or not fitting):
            outcome = "the average starts again" if fitting else "its own weights are used"
            warnings.warn(f"{checkpoint} has no BEMA state, so {outcome}.", stacklevel=2)
        elif not fitting and self._hook is None:
            _say("BEMA: this process has no average of these weights, and uses them as they are.")

    def _attach(self, trainer: Trainer, saved: dict[str, Any] | None) -> None:
        config = self._averages.main
        if self._auto:
            last_step = 0 if saved else trainer.estimated_stepping_batches
            if 0 <= last_step < math.inf:  # a run of unknown length keeps the default
                config = with_auto_update_freq(
                    config,
                    step=trainer.global_step,
                    last_step=int(last_step),
                    saved=saved["update_freq"] if saved else None,
                    file=sys.stderr,
                )
        averages = replace(self._averages, main=config)
        self._hook = ModuleHook(trainer, averages, saved, **self._options)
        exporting.check(self._hook.adapter)
        if trainer.state.fn == "fit" and self._folder:
            claim_outputs(self._hook.bema, self._folder / BEMA_MODEL)

    def _ship(self, hook: ModuleHook, folder: Path) -> None:
        held_out: HeldOut | str = "the callback has tune=False"
        with isolate_rng():
            if self._tune:
                held_out = held_out_for_tuning(
                    hook.bema,
                    folder,
                    functools.partial(held_out_of, hook.trainer, hook.bema, self._metric),
                    has_checkpoints=bool(hook.trainer.checkpoint_callbacks),
                )
            progress = functools.partial(heartbeat, file=sys.stderr)
            verdict = finish(hook.bema, folder, held_out, progress=progress)
        _say(*verdict.lines(folder))

    def _close(self) -> None:
        if self._hook:
            self._hook.close()
        self._hook = None

    def _checked_folder(self, trainer: Trainer) -> Path:
        """Raise before the first step if the weights could not be written after the last."""
        name = os.fspath(self._output_dir or trainer.log_dir or trainer.default_root_dir)
        if "://" in name:
            raise InputError(f"BEMACallback cannot write to {name}. Give it a local `output_dir`.")
        target = Path(name, BEMA_MODEL)
        with ranks.raise_on_all_ranks(InputError, f"Creating {name}"):
            if ranks.rank() == 0:
                target.parent.mkdir(parents=True, exist_ok=True)
        check_target(target)
        atomic.check_renames(target.parent)
        return target.parent


def _among_ranks_of(trainer: Trainer) -> AbstractContextManager[None]:
    """After a distributed fit, rank 0 may test in a Trainer of its own."""
    return ranks.use_process_group(ranks.SELF if trainer.world_size == 1 else None)


def _refuse_other_averaging(trainer: Any) -> None:
    for callback in trainer.callbacks:
        names = {cls.__name__ for cls in type(callback).__mro__}
        if names & {"WeightAveraging", "StochasticWeightAveraging"}:
            raise UsageError(
                f"{type(callback).__name__} overwrites the weights that BEMACallback follows. "
                f'Remove it: `extra={{"ema": BEMAConfig(method="ema")}}` keeps an EMA beside BEMA.'
            )


def _rewraps(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "strategy_name", None) in _REWRAPPING_STRATEGIES


def _is_monitored(trainer: Trainer) -> bool:
    monitors = (getattr(callback, "monitor", None) for callback in trainer.checkpoint_callbacks)
    return trainer.state.fn == "fit" and any(monitors)


def _say(*lines: str) -> None:
    """On the stream that Lightning logs to."""
    say(*lines, file=sys.stderr)
