"""The callback that users put in `Trainer(callbacks=[...])`."""

from typing import Any

import torch
from transformers import TrainerCallback

from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.placement import state_device
from scale_bema.errors import UsageError
from scale_bema.hook import BEMA
from scale_bema.integrations.transformers.caller import train_call
from scale_bema.integrations.transformers.reference import SyncSchedule
from scale_bema.integrations.transformers.run import TrainerHook


class BEMACallback(TrainerCallback):
    """Averages the weights while a Trainer runs, and writes the result to `<output_dir>/bema`.

    It takes the arguments of TRL's `BEMACallback` in their order. The first seven are those of
    `BEMAConfig`.

    Args:
        device: Where each rank keeps its share of the state. None means beside the weights.
        update_ref_model: Copy the averaged weights into the trainer's reference model.
        ref_model_update_freq: Steps between two such copies.
        ref_model_update_after: The step from which those steps are counted.
        evaluate: Add `eval_bema_*` metrics to each evaluation, which then takes two passes.
        shard_state: Under DDP, split the state across the ranks instead of copying it to each.
        method, decay: As in `BEMAConfig`.
    """

    def __init__(
        self,
        update_freq: int = 400,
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
        method: str = "bema",
        decay: float | None = None,
    ) -> None:
        schedules = ema_power, bias_power, lag, update_after, multiplier, min_ema_multiplier
        self.config = BEMAConfig(update_freq, *schedules, method=method, decay=decay)
        schedule = SyncSchedule(ref_model_update_freq, ref_model_update_after)
        self._options: dict[str, Any] = {
            "device": state_device(device),
            "schedule": schedule if update_ref_model else None,
            "evaluate": evaluate,
            **({"shard_state": True} if shard_state else {}),
        }
        self._run: TrainerHook | None = None

    @property
    def bema(self) -> BEMA:
        """The hook of the current or last `train()`, for `swapped`, `export` and so on."""
        return self._started.bema

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run = TrainerHook(train_call(state), self.config, **self._options)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started.after_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started.finish()

    @property
    def _started(self) -> TrainerHook:
        if self._run is None:
            raise UsageError("BEMACallback has no average until `train()` starts with it.")
        return self._run
