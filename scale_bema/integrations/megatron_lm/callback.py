"""The callback that users put in `pretrain(callbacks=[...])`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch
from megatron.training import global_vars
from megatron.training.callbacks import CallbackContext

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import WEIGHTS
from scale_bema.averaging.placement import Offload
from scale_bema.engines.dispatch import adapter_for
from scale_bema.errors import InputError, UnsupportedError
from scale_bema.hook import BEMA, attach
from scale_bema.hook.bema import with_auto_update_freq
from scale_bema.integrations.common import check_arguments
from scale_bema.integrations.megatron_lm import loop, records, results, saved_state
from scale_bema.integrations.megatron_lm.hook import PretrainHook
from scale_bema.integrations.megatron_lm.loop import TensorBoardCleaner
from scale_bema.parallel import ranks
from scale_bema.provenance import SnapshotConfig


class MegatronBEMACallback(TensorBoardCleaner):
    """Averages the weights, validates them beside the live ones, and writes them under `--save`.

    Args:
        config: BEMA's settings.
        evaluate: The weights that Megatron's own validation and test runs see.
        export_to: Where the weights to ship go at the end. By default `bema` under `--save`.
        update_freq: In place of `config`'s. "auto" suits it to the run's length, and a resumed run
            keeps the saved one.
        tune: At the end, fit the weights to ship on some validation batches, and test on the rest.
        tune_examples: How many validation samples the fit takes, rounded down to whole batches. By
            default a quarter, up to 256.
        extra: More averages by name: a `BEMAConfig`, or the settings that differ from `config`.
        offload: As in `attach`.
        snapshot: What the copy of the code in `code/` holds.
        options: Passed on to `attach`. `hf_config="auto"` exports in Hugging Face format.
    """

    def __init__(
        self,
        config: BEMAConfig | None = None,
        *,
        evaluate: str = "live",
        export_to: str | os.PathLike[str] | None = None,
        update_freq: int | Literal["auto"] | None = None,
        tune: bool = True,
        tune_examples: int | None = None,
        extra: Mapping[str, BEMAConfig | Mapping[str, Any]] | None = None,
        offload: Offload | None = None,
        snapshot: SnapshotConfig | None = None,
        **options: Any,
    ) -> None:
        if evaluate not in WEIGHTS:
            raise InputError(f"evaluate is one of {', '.join(WEIGHTS)}, not {evaluate!r}.")
        if tune_examples is not None and not (type(tune_examples) is int and tune_examples > 0):
            raise InputError(f"tune_examples is a whole number from 1 up, not {tune_examples!r}.")
        self._config, self._auto = config or BEMAConfig(), update_freq == "auto"
        if update_freq is not None and update_freq != "auto":
            self._config = replace(self._config, update_freq=update_freq)
        self._extra = {
            name: _settings(name, own) if isinstance(own, BEMAConfig) else dict(own)
            for name, own in (extra or {}).items()
        }
        self._tune, self._offload, self._options = tune, offload, options
        self._evaluate, self._snapshot, self._tune_examples = evaluate, snapshot, tune_examples
        self._export_to = Path(export_to) if export_to else None
        check_arguments(self._averages(self._config), tune=tune, offload=offload, evaluate=evaluate)
        self._lock = ExitStack()
        self._run: PretrainHook | None = None
        self.bema: BEMA | None = None
        """The hook, once Megatron has built the model."""

    def on_setup_start(self, context: CallbackContext) -> None:
        """Before the checkpoint is loaded, since a job that still runs would save newer ones."""
        if loop.skips_training() and loop.uses_fsdp():
            raise UnsupportedError(
                "Megatron does not load a checkpoint of Megatron-FSDP's without training. Drop "
                "--skip-train, or write the average with `scale-bema export`."
            )
        self._lock = records.lock_save_folder()

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The first event after Megatron has loaded its checkpoint."""
        saved_state.check_settings()
        iteration, optimizer = loop.train_counters(context).iteration, context.optimizer
        saved = saved_state.find(iteration)
        if loop.skips_training():
            # The hook learns from an optimizer which weights to follow. This one never steps.
            weights = [weight for chunk in context.model for weight in chunk.parameters()]
            optimizer = torch.optim.SGD([{"params": weights}])
        elif optimizer is None:
            raise UnsupportedError("This run has no optimizer, whose master weights BEMA follows.")
        averages = self._averages_for_launch(iteration, saved)
        self.bema = self._attach(context.model, optimizer, averages, iteration)
        if saved:
            saved_state.load(self.bema, saved)
        self._run = PretrainHook(
            self.bema,
            context,
            lock=self._lock,
            evaluate=self._evaluate,
            export_to=self._export_to,
            snapshot=self._snapshot,
            tune=self._tune,
            tune_examples=self._tune_examples,
        )

    def on_train_step_start(self, context: CallbackContext) -> None:
        if self._run:
            self._run.start_step()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if self._run:
            self._run.end_step()

    def on_eval_start(self, context: CallbackContext) -> None:
        if self._run:
            self._run.swap_in()

    def on_eval_end(self, context: CallbackContext) -> None:
        if self._run:
            self._run.swap_out()

    on_test_start, on_test_end = on_eval_start, on_eval_end

    def on_train_end(self, context: CallbackContext) -> None:
        if self._run:
            self._run.end_training()

    def _averages(self, main: BEMAConfig) -> AverageSet:
        """The extra averages inherit from `main` what they leave out, such as its `update_freq`."""
        return AverageSet.from_json(asdict(main) | {"extra": self._extra})

    def _averages_for_launch(self, iteration: int, saved: Path | None) -> AverageSet:
        has_own_settings = self._config != BEMAConfig() or self._extra
        if saved and loop.skips_training() and not has_own_settings:
            return saved_state.averages(saved)  # only to evaluate, so they need not be repeated
        if not self._auto:
            return self._averages(self._config)
        config = with_auto_update_freq(
            self._config,
            step=iteration,
            last_step=global_vars.get_run_config().train.train_iters or 0,
            saved=saved_state.averages(saved).main.update_freq if saved else None,
        )
        return self._averages(config)

    def _attach(self, model: Any, optimizer: Any, averages: AverageSet, iteration: int) -> BEMA:
        options = dict(self._options)
        if options.get("hf_config") == "auto":
            options = results.attach_options() | options
        with ranks.use_process_group(options.pop("process_group", None)):
            # `iteration` also counts skipped steps, so the optimizer's count goes first. That is
            # 0 if a new optimizer has joined the run midway.
            adapter = adapter_for(model, optimizer, **options)
            step = adapter.applied_steps() or iteration
            return attach(
                adapter, averages.main, extra=averages.extra, offload=self._offload, step=step
            )


def _settings(name: str, config: BEMAConfig) -> dict[str, Any]:
    """All of an extra average's settings, with "auto" resolved as in `attach`."""
    return asdict(AverageSet(config, {name: config}).extra[name])
