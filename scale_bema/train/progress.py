"""The numbers that are logged for each step."""

import copy
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from transformers import AutoModelForCausalLM

from scale_bema.hook import reporting
from scale_bema.hook.reporting import Advance, heartbeat
from scale_bema.metrics import mfu
from scale_bema.parallel import ranks
from scale_bema.text import weights_label
from scale_bema.train import lora
from scale_bema.train.backends.base import StepResult
from scale_bema.train.flops import Flops
from scale_bema.train.job import Batch, Job

# JOINED train.display:
# What a person sees of a run. Only rank 0 prints.

_TITLES = {"loss": "Held-out loss per response token", "exact_match": "Share of exact answers"}


class Display:
    """Lines of text, and progress: as bars on a terminal, and as more lines in a log."""

    def __init__(self) -> None:
        self._console = Console(quiet=ranks.rank() != 0, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            *Progress.get_default_columns(),
            "left, after",
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=math.inf,  # or steps of over 30 s would give no time left
        )

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, name: str, total: float) -> Iterator[Advance]:
        if self._console.quiet or not self._console.is_interactive:
            with heartbeat(name, total) as advance:
                yield advance
            return
        with nullcontext() if self._bars.tasks else self._bars:
            task = self._bars.add_task(name, total=total)
            try:
                yield partial(self._bars.advance, task)
            finally:
                self._bars.remove_task(task)

    def scores(
        self, by_step: Mapping[int, Mapping[str, float]], metric: str, examples: str
    ) -> None:
        """A row for each step and average. Names are "live", "bema", "slow/bema" and the like."""
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        for step, scores in by_step.items():
            for name, score in scores.items():
                average, _, kind = name.rpartition("/")
                rows[f"{step} {average}".strip()][weights_label(kind)] = f"{score:.4f}"
        headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
        table = Table("step", *headings)
        for label, row in rows.items():
            table.add_row(label, *(row.get(heading, "") for heading in headings))
        self.say(f"{_TITLES[metric]}, on {examples}:")
        self._console.print(table)


# JOINED train.step_metrics:
# The numbers that are logged for each step.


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
        memory, bema_seconds = ranks.all_reduce_max([reporting.peak_bytes(), in_hook])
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
            values |= reporting.schedules(bema)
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
