"""Watching a run: what rank 0 prints, the metrics of each step, and profiler traces."""

import copy
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from torch import profiler
from transformers import AutoModelForCausalLM

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.hook import reporting
from scale_bema.hook.reporting import Advance, heartbeat
from scale_bema.metrics import mfu
from scale_bema.parallel import ranks
from scale_bema.text import weights_label
from scale_bema.train import lora
from scale_bema.train.backends.base import StepResult
from scale_bema.train.flops import Flops
from scale_bema.train.job import Batch, Job
from scale_bema.train.settings import ProfileSettings

_TITLES = {"loss": "Held-out loss per response token", "exact_match": "Share of exact answers"}


class Display:
    """Lines of text, and progress: bars on a terminal, and lines in a log. Only rank 0 prints."""

    def __init__(self) -> None:
        self._console = Console(quiet=ranks.rank() != 0, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            *Progress.get_default_columns(),
            "left, after",
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=math.inf,  # by default, steps of over 30 s give no estimate
        )

    def say(self, *lines: str) -> None:
        for line in lines:
            self._console.print(line, soft_wrap=True)

    @contextmanager
    def progress(self, name: str, total: float) -> Iterator[Advance]:
        if self._console.quiet or not self._console.is_interactive:
            with heartbeat(name, total) as advance:
                yield advance
            return
        # An evaluation's bar appears under that of training, whose display is already running.
        with nullcontext() if self._bars.tasks else self._bars:
            task = self._bars.add_task(name, total=total)
            try:
                yield partial(self._bars.advance, task)
            finally:
                self._bars.remove_task(task)

    def scores(
        self, by_step: Mapping[int, Mapping[str, float]], metric: str, examples: str
    ) -> None:
        """Print a row for each step and average. Scores are named "live", "slow/bema" and so on."""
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


class StepMeter:
    """Times a step, and gives its metrics. Every rank calls every method."""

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
        rate = int(batch.lengths.sum()) / seconds
        values = {
            "train/loss": loss,
            "train/lr": result.lr,
            "train/grad_norm": result.grad_norm if result.applied else None,
            "train/skipped": None if result.applied else 1,
            "perf/tokens_per_second": rate,
            "perf/peak_memory_gib": memory / 2**30,
        }
        if self._flops:
            step_flops = self._flops.step(batch.lengths, batch.loss_tokens)
            flops = step_flops / seconds / ranks.world_size()
            values["perf/tflops_per_rank"] = flops / 1e12
            values["perf/mfu"] = mfu(flops, self._device, self._job.config.precision)
        if bema := self._job.bema:
            values["bema/seconds"] = bema_seconds
            values |= reporting.schedules(bema)
        return {tag: value for tag, value in values.items() if value is not None}

    def _bema_seconds(self) -> float:
        return self._job.bema.seconds if self._job.bema else 0.0


def _model_flops(job: Job) -> Flops | None:
    """Counted on a meta-device copy, since the engine's model is sharded or is Megatron's."""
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


class Profiler(ExitStack):
    """Enter it around the loop, and `step` around each step. An early exit saves the trace too."""

    def __init__(self, config: ProfileSettings, run: Path, rank: int, world_size: int) -> None:
        super().__init__()
        if max(config.ranks) >= world_size:
            raise InputError(
                f"profile.ranks has rank {max(config.ranks)}, and this job's last is "
                f"{world_size - 1}."
            )
        first = config.first_step if rank in config.ranks else None
        self._window = range(first, first + config.steps) if first else range(0)
        self._folder, self._rank = run / file_names.PROFILES, rank
        self._traced: list[int] = []

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number not in self._window:
            yield
            return
        if not self._traced:
            profile = profiler.profile()
            with warnings.catch_warnings():  # it warns about later cycles, and there are none
                warnings.filterwarnings("ignore", ".*Profiler clears events")
                profile.start()
            self.callback(self._stop_and_save, profile)
        self._traced.append(number)
        with profiler.record_function(f"step {number}"):
            yield
        if number == self._window[-1]:
            self.close()

    def _stop_and_save(self, profile: Any) -> None:
        profile.stop()
        name = f"rank{self._rank}.steps{self._traced[0]}-{self._traced[-1]}.pt.trace.json.gz"
        try:
            with atomic_write(self._folder / name) as staged:
                profile.export_chrome_trace(str(staged))
        except (OSError, RuntimeError) as error:  # a failed trace must not end the run
            warnings.warn(f"The trace {self._folder / name} was not written: {error}", stacklevel=1)
