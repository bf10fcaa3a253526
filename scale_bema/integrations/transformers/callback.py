"""The callback that users put in `Trainer(callbacks=[...])`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import Trainer, TrainerCallback

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import (
    BEMAConfig,
    arguments_of,
    refuse_schedule_beside_decay,
    remembers_arguments,
)
from scale_bema.averaging.placement import Offload
from scale_bema.checkpoint.claim import locked
from scale_bema.errors import InputError, UnsupportedError, UsageError
from scale_bema.hook import BEMA
from scale_bema.integrations.common import check_arguments
from scale_bema.integrations.transformers.hook import TrainCall, TrainerHook, unlock_on_error
from scale_bema.integrations.transformers.reference import SyncSchedule, add_reference_adapter


@remembers_arguments
class BEMACallback(TrainerCallback):
    """Averages the weights while a Trainer runs, and writes those to ship to `<output_dir>/bema`.

    It takes the arguments of TRL's `BEMACallback` in their order. The first seven are those of
    `BEMAConfig`.

    Args:
        update_freq: "auto" suits it to the run's length when `train()` starts, and `config` has
            the value from then on. A resumed run keeps the saved one.
        device: Where each rank keeps its share of the state. None means beside the weights. With
            "cpu", the often updated power average still goes there if the GPU has room.
        update_ref_model: Copy the averaged weights into the trainer's reference model.
        ref_model_update_freq: Steps between two such copies.
        ref_model_update_after: The step from which those steps are counted.
        evaluate: Add `eval_bema_*` metrics to each evaluation, which then takes two passes.
        shard_state: Under DDP, split the state across the ranks instead of copying it to each.
        method, decay, gamma: As in `BEMAConfig`. `method="bema", tune=False` gives TRL's weights.
        tune: At the end, fit the weights to ship on part of `eval_dataset`, and test on the rest.
        extra: More averages by name, as in `attach`. Tuning mixes them in.
        offload: As in `attach`: the part of the state to keep on the host. It takes the place of
            `device="cpu"`, so the rest lies beside the weights.
    """

    def __init__(
        self,
        update_freq: int | Literal["auto"] = 400,
        ema_power: float = 0.5,
        bias_power: float = 0.2,
        lag: float = 10,
        update_after: int = 0,
        multiplier: float = 1.0,
        min_ema_multiplier: float = 0.0,
        device: str | torch.device | None = "cpu",
        update_ref_model: bool = False,
        ref_model_update_freq: int = 400,
        ref_model_update_after: int = 0,
        *,
        evaluate: bool = True,
        shard_state: bool = False,
        method: str = BEMAConfig.method,
        decay: float | None = None,
        gamma: float = BEMAConfig.gamma,
        tune: bool = True,
        extra: Mapping[str, BEMAConfig] | None = None,
        offload: Offload | None = None,
    ) -> None:
        if isinstance(update_freq, str) and update_freq != "auto":
            raise InputError(f'update_freq is a number of steps or "auto", not {update_freq!r}.')
        if decay is not None:
            refuse_schedule_beside_decay(arguments_of(self))
        steps = BEMAConfig.update_freq if isinstance(update_freq, str) else update_freq
        schedules = ema_power, bias_power, lag, update_after, multiplier, min_ema_multiplier
        self.config = BEMAConfig(steps, *schedules, method=method, decay=decay, gamma=gamma)
        self._averages = AverageSet(self.config, {} if extra is None else extra)
        check_arguments(self._averages, tune=tune, offload=offload, device=device)
        schedule = SyncSchedule(ref_model_update_freq, ref_model_update_after)
        self._options: dict[str, Any] = {
            "auto_update_freq": update_freq == "auto",
            "device": device,
            "offload": offload,
            "shard_state": shard_state,
            "schedule": schedule if update_ref_model else None,
            "evaluate": evaluate,
            "tune": tune,
        }
        self._run: TrainerHook | None = None

    @property
    def bema(self) -> BEMA:
        """The hook of the current or last `train()`, for `swapped`, `export` and so on."""
        return self._started.bema

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._options["schedule"]:
            add_reference_adapter(kwargs["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        call, averages = _train_call(state), replace(self._averages, main=self.config)
        lock = locked(call.output_dir)
        self._run = unlock_on_error(lock, TrainerHook, call, averages, lock, **self._options)
        self.config = self._run.bema.config

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started.after_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started.finish()

    @property
    def _started(self) -> TrainerHook:
        if self._run is None:
            raise UsageError("BEMACallback has no average until `train()` starts with it.")
        return self._run


def _train_call(state: Any) -> TrainCall:
    """The call of `train` under way whose `TrainerState` is `state`, read from the call stack.

    A callback is shown neither the Trainer, nor the wrapped model, nor the checkpoint that the run
    resumes from, and a drop-in for TRL's cannot ask the user for them.
    """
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
