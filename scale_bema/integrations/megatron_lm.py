"""BEMA in Megatron-LM's own `pretrain` loop, which takes callbacks from Megatron-Core 0.20 on."""

import functools
import logging
import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.checkpoint import atomic
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.export.writer import check_target
from scale_bema.file_names import BEMA_MODEL, CALLBACK_STATE
from scale_bema.hook import BEMA, attach
from scale_bema.parallel import ranks

try:
    from megatron.training import checkpointing, global_vars, training
    from megatron.training.callbacks import Callback, CallbackContext
except ModuleNotFoundError as error:
    if error.name not in ("megatron.training", "megatron.training.callbacks"):
        raise
    raise UnsupportedError(
        "Megatron-LM's `pretrain` takes callbacks from megatron-core 0.20 on. With an older "
        "release, call `attach` in a loop of your own."
    ) from error


class MegatronBEMACallback(Callback):
    """Pass it to `pretrain(..., callbacks=[...])`.

    Args:
        config: BEMA's settings.
        evaluate: The weights that Megatron's validation and test runs see.
        export_to: Where the BEMA weights go when training ends. By default `bema` under `--save`.
        options: Passed on to `attach`, such as `hf_config` for an export in Hugging Face format.
    """

    def __init__(
        self,
        config: BEMAConfig | None = None,
        *,
        evaluate: str = "live",
        export_to: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if evaluate not in WEIGHTS:
            raise InputError(f'evaluate is "bema", "ema" or "live", not {evaluate!r}.')
        self._config, self._evaluate, self._export_to = config, evaluate, export_to
        self._options, self._swap = options, ExitStack()
        self.bema: BEMA | None = None
        """The hook, once Megatron has built the model."""

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The first event after Megatron has loaded its checkpoint."""
        settings = global_vars.get_run_config().checkpoint
        if settings.non_persistent_ckpt_type is not None:
            raise UnsupportedError(
                "BEMA's state is not saved with non-persistent checkpoints, so a restart from one "
                "would lose the average. Leave non_persistent_ckpt_type unset."
            )
        if context.optimizer is None:
            raise UnsupportedError("This run has no optimizer, whose master weights BEMA follows.")
        self.bema = attach(
            context.model, self._config, optimizer=context.optimizer, **self._options
        )
        if target := self._target():
            check_target(target)
        # Megatron 0.20 keeps the iteration in its global args, and 0.21 in `train_state`.
        progress = getattr(context, "train_state", None) or global_vars.get_args()
        if iteration := progress.iteration:
            self._resume(self.bema, settings.load, iteration)
        self._save_with_checkpoints()

    def on_eval_start(self, context: CallbackContext) -> None:
        self._swap.close()
        if self.bema is not None and self._evaluate != "live":
            self._swap.enter_context(self.bema.swapped(self._evaluate))

    def on_eval_end(self, context: CallbackContext) -> None:
        self._swap.close()

    on_test_start = on_eval_start
    # At the run's time limit, an evaluation sends no end event, so the next step ends the swap.
    on_test_end = on_train_step_start = on_eval_end

    def on_train_end(self, context: CallbackContext) -> None:
        self._swap.close()
        if self.bema is not None and (target := self._target()):
            self.bema.export(target)

    def _target(self) -> Path | None:
        root = global_vars.get_run_config().checkpoint.save
        target = self._export_to or (root and Path(root, BEMA_MODEL))
        return Path(target) if target else None

    def _resume(self, bema: BEMA, root: str | None, iteration: int) -> None:
        folder = _state_folder(root or "", iteration)
        if ranks.broadcast_object(root is not None and atomic.readable(folder).exists()):
            bema.load(folder)
        else:
            warnings.warn(
                f"The checkpoint of iteration {iteration} has no BEMA state, so the average starts "
                f"at its weights.",
                stacklevel=2,
            )

    def _save_with_checkpoints(self) -> None:
        """Wrap `save_checkpoint`, so that the average is saved just before the model.

        Megatron's checkpoint event fires after the save. A crash before the event would leave a
        checkpoint without the average, and after an asynchronous save the average has moved on.
        """
        # An earlier run in this process, as after an in-process restart, left its wrapper behind.
        save = getattr(training.save_checkpoint, "without_bema", training.save_checkpoint)

        @functools.wraps(save)
        def save_checkpoint(iteration: int, *args: Any, **kwargs: Any) -> Any:
            self._swap.close()
            root = kwargs.get("save") or global_vars.get_run_config().checkpoint.save
            if self.bema is not None:
                self.bema.save(_state_folder(root, iteration))
            return save(iteration, *args, **kwargs)

        save_checkpoint.without_bema = save  # type: ignore[attr-defined]
        training.save_checkpoint = save_checkpoint
        logger = logging.getLogger("megatron.core.dist_checkpointing.serialization")
        logger.addFilter(_drop_overwrite_warning)


def _state_folder(root: str, iteration: int) -> Path:
    """Inside the checkpoint, so that Megatron deletes the two together."""
    return Path(
        checkpointing.get_checkpoint_name(root, iteration, return_base_dir=True), CALLBACK_STATE
    )


def _drop_overwrite_warning(record: logging.LogRecord) -> bool:
    """Megatron mistakes a folder that holds only BEMA's state for a failed save, and warns."""
    return not record.getMessage().startswith("Overwriting old incomplete")
