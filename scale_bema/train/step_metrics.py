"""The numbers that are logged for each step."""

import math
import time

import torch

from scale_bema.batches import GlobalBatch
from scale_bema.hook import measurements
from scale_bema.metrics import mfu
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly, live
from scale_bema.train.backends.base import StepResult
from scale_bema.train.job import Job


class StepMeter:
    """Every rank calls every method."""

    def __init__(self, job: Job) -> None:
        self._job = job
        owned = (p for p in live.trained_shards(job.backend.adapter) if p.shard.owned)
        self.parameters = sum(math.prod(s.shape) for s in assembly.global_specs(owned).values())
        self._device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()
        self._bema_before = self._bema_seconds()

    def read(self, batch: GlobalBatch, loss: float, result: StepResult) -> dict[str, float]:
        """The metrics of the step since `start`. Time and memory are the worst rank's."""
        seconds = time.perf_counter() - self._started
        in_hook = self._bema_seconds() - self._bema_before
        memory, bema_seconds = ranks.all_reduce_max([measurements.peak_bytes(), in_hook])
        rate = batch.real_tokens / seconds
        # Six operations for each weight and token; attention's share is left out.
        flops = 6 * self.parameters * rate / ranks.world_size()
        values = {
            "train/loss": loss,
            "train/lr": result.lr,
            "train/grad_norm": result.grad_norm if result.applied else None,
            "train/skipped": None if result.applied else 1,
            "perf/tokens_per_second": rate,
            "perf/peak_memory_gib": memory / 2**30,
            "perf/mfu": mfu(flops, self._device, self._job.config.precision),
        }
        if bema := self._job.bema:
            values["bema/seconds"] = bema_seconds
            values |= measurements.schedules(bema)
        return {tag: value for tag, value in values.items() if value is not None}

    def _bema_seconds(self) -> float:
        return self._job.bema.seconds if self._job.bema else 0.0
