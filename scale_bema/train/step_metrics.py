"""The numbers that are logged for each step."""

import copy
import time
import warnings

import torch
from transformers import AutoModelForCausalLM

from scale_bema.hook import measurements
from scale_bema.metrics import mfu
from scale_bema.parallel import ranks
from scale_bema.train import lora
from scale_bema.train.backends.base import StepResult
from scale_bema.train.flops import Flops
from scale_bema.train.job import Batch, Job


class StepMeter:
    """Every rank calls every method."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._flops = _model_flops(job)
        self._device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()
        self._bema_before = self._bema_seconds()

    def read(self, batch: Batch, loss: float, result: StepResult) -> dict[str, float]:
        """The metrics of the step since `start`. Time and memory are the worst rank's."""
        seconds = time.perf_counter() - self._started
        in_hook = self._bema_seconds() - self._bema_before
        memory, bema_seconds = ranks.all_reduce_max([measurements.peak_bytes(), in_hook])
        rate = batch.real_tokens / seconds
        values = {
            "train/loss": loss,
            "train/lr": result.lr,
            "train/grad_norm": result.grad_norm if result.applied else None,
            "train/skipped": None if result.applied else 1,
            "perf/tokens_per_second": rate,
            "perf/peak_memory_gib": memory / 2**30,
        }
        if self._flops:
            flops = (
                self._flops.step(batch.lengths, batch.loss_tokens) / seconds / ranks.world_size()
            )
            values["perf/tflops_per_rank"] = flops / 1e12
            values["perf/mfu"] = mfu(flops, self._device, self._job.config.precision)
        if bema := self._job.bema:
            values["bema/seconds"] = bema_seconds
            values |= measurements.schedules(bema)
        return {tag: value for tag, value in values.items() if value is not None}

    def _bema_seconds(self) -> float:
        return self._job.bema.seconds if self._job.bema else 0.0


def _model_flops(job: Job) -> Flops | None:
    """From a model without weights: the engine's own is split, or is not Transformers' at all."""
    try:
        with torch.device("meta"):
            whole = AutoModelForCausalLM.from_config(
                copy.deepcopy(job.model_config), attn_implementation="eager"
            )
            lora.add_adapters(whole, job.config)
        return Flops.of(whole)
    except Exception as error:  # an architecture that cannot be counted can still be trained
        if ranks.rank() == 0:
            warnings.warn(
                f"This model's FLOPs and MFU are not logged: {error!r:.200}", stacklevel=1
            )
        return None
