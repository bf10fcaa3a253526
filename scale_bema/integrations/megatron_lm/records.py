"""What a launch records under `--save`: its code, its metrics, and how far the run is to go."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.optimizer_param_scheduler import get_canonical_lr_for_logging
from megatron.training import global_vars

from scale_bema import file_names
from scale_bema.checkpoint import atomic, claim
from scale_bema.errors import InputError
from scale_bema.hook import BEMA, reporting
from scale_bema.integrations.megatron_lm.held_out import losses_on_all_ranks, reported_loss
from scale_bema.metrics import MetricLogger, MetricsConfig, sinks
from scale_bema.parallel import ranks
from scale_bema.provenance import SnapshotConfig, take_snapshot


def lock_save_folder() -> ExitStack:
    """Lock `--save` until the result is closed. A job that only evaluates writes nothing there."""
    settings = global_vars.get_run_config()
    root = settings.checkpoint.save
    if not root or "://" in str(root) or settings.validation.skip_train:
        return ExitStack()
    return claim.locked(Path(root))


def has_another_logger(folder: Path) -> bool:
    """Whether the script keeps metrics of its own under the names that ours would have."""
    taken = any((folder / name).exists() for name in (file_names.METRICS, file_names.ATTEMPTS))
    return ranks.broadcast_object(taken and not (folder / file_names.PRETRAIN_PLAN).exists())


class _Step(NamedTuple):
    """An iteration's metrics. This rank's own may still be tensors on the device, or None."""

    iteration: int
    skipped: bool
    loss: Any
    mine: dict[str, Any]
    """Values that differ between the ranks, of which the largest is logged."""
    common: dict[str, float]
    """Values that are logged as rank 0 has them."""


def _copied(value: Any) -> Any:
    """Megatron may write the next iteration's value into the same tensor."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class Records:
    """The metrics and the code snapshot of one launch. Every rank calls every method."""

    def __init__(
        self, folder: Path, bema: BEMA, iteration: int, snapshot: SnapshotConfig | None
    ) -> None:
        self._folder, self._bema, self._iteration = folder, bema, iteration
        with ranks.raise_on_all_ranks(InputError, f"Opening {folder}"):
            if ranks.rank() == 0:
                (folder / file_names.STOPPED).unlink(missing_ok=True)
        atomic.check_shared(folder)
        plan = {"version": 1, "steps": global_vars.get_run_config().train.train_iters}
        claim.write_text(folder / file_names.PRETRAIN_PLAN, json.dumps(plan) + "\n")
        self._unlogged: list[_Step] = []
        self._metrics = MetricLogger(
            folder,
            MetricsConfig(console_every=0, tensorboard=False),  # Megatron has its own of both
            resume_step=iteration,
            snapshot=take_snapshot(folder / file_names.CODE, snapshot, exclude=[folder]),
        )
        rows = sinks.read_rows(folder / file_names.METRICS) if ranks.rank() == 0 else ()
        # What an earlier launch logged for the iteration that this one resumes at.
        self._logged = {(iteration, tag) for row in rows if row["step"] == iteration for tag in row}

    def start_step(self, context: Any) -> None:
        self._started, self._hook_seconds = time.perf_counter(), self._bema.seconds
        self._lr = _copied(get_canonical_lr_for_logging(context.optimizer.param_groups))

    def end_step(self, context: Any, iteration: int) -> None:
        """Note the step's metrics. They are reduced, which waits, only where Megatron logs too."""
        tokens = get_current_global_batch_size() * global_vars.get_args().seq_length
        # A rank without trained weights has neither a rate nor a norm.
        mine = {
            "train/lr": self._lr,
            "train/grad_norm": _copied(context.grad_norm),
            "perf/peak_memory_gib": reporting.peak_bytes() / 2**30,
            "bema/seconds": self._bema.seconds - self._hook_seconds,
        }
        common = {"perf/tokens_per_second": tokens / (time.perf_counter() - self._started)}
        common |= reporting.schedules(self._bema)
        loss = _copied(reported_loss(context.loss_dict))
        self._unlogged.append(_Step(iteration, bool(context.skipped_iter), loss, mine, common))
        if iteration % global_vars.get_args().log_interval == 0:
            self._log_steps()

    def log(self, iteration: int, values: Mapping[str, float]) -> None:
        """A resumed run validates its checkpoint on other batches, so an earlier value stays."""
        self._log_steps()
        new = {tag: v for tag, v in values.items() if (iteration, tag) not in self._logged}
        self._metrics.log(iteration, new)

    def flush(self) -> None:
        self._log_steps()
        self._metrics.flush()

    def _log_steps(self) -> None:
        steps, self._unlogged = self._unlogged, []
        if not steps:
            return
        losses = losses_on_all_ranks([step.loss for step in steps])
        mine = [float(value or 0) for step in steps for value in step.mine.values()]
        largest = iter(ranks.all_reduce_max(mine))
        for step, loss in zip(steps, losses, strict=True):
            for jumped in range(self._iteration + 1, step.iteration):  # by --iterations-to-skip
                self._metrics.log(jumped, {"train/skipped": 1})
            self._iteration = step.iteration
            values = {"train/loss": loss} | {tag: next(largest) for tag in step.mine}
            if step.skipped:
                del values["train/grad_norm"]
                values["train/skipped"] = 1
            self._metrics.log(step.iteration, values | step.common)

    def close(self, *, stopped: bool) -> None:
        self._log_steps()
        self._metrics.close()
        if stopped:
            claim.write_text(self._folder / file_names.STOPPED, "")


def log_to_megatron(iteration: int, values: Mapping[str, float]) -> None:
    """Add to Megatron's TensorBoard and W&B logs, on the rank that has them."""
    if tensorboard := global_vars.get_tensorboard_writer():
        for tag, value in values.items():
            tensorboard.add_scalar(tag, value, iteration)
    if wandb := global_vars.get_wandb_writer():
        wandb.log(dict(values), iteration)
