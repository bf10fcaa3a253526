"""overhead.py's job under the trainer's flags: the trainer's own set-up and step."""

import os
from argparse import Namespace
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from benchmarks.scaling import blocks
from scale_bema.errors import InputError
from scale_bema.export import libraries
from scale_bema.metrics import MetricLogger, MetricsConfig
from scale_bema.parallel import launch, ranks
from scale_bema.train import malloc, model, trainer
from scale_bema.train.config import RunConfig, parse_config
from scale_bema.train.job import Job
from scale_bema.train.loop import Loop
from scale_bema.train.preemption import StopSignals
from scale_bema.train.progress import Display


def measure(options: Namespace, flags: list[str]) -> dict[str, Any]:
    config = parse_config([*flags, "--bema"])
    if not config.epochs:  # those become steps only once the data is read
        blocks.check_length(config.steps, options)
    for name, value in config.backend.environment().items():
        os.environ.setdefault(name, value)
    launch.start(timedelta(minutes=config.distributed_timeout_minutes))
    transformers.logging.disable_progress_bar()
    with (
        blocks.scratch_folder(options.report_dir) as scratch,
        libraries.restricted_kernels(config.backend.may_fetch),
    ):
        job = _prepare(config, scratch)
        blocks.check_length(job.config.steps - job.step, options)
        result = _train(job, options, scratch)
    dist.destroy_process_group()
    return result


def _prepare(config: RunConfig, scratch: Path) -> Job:
    """As a new run in `scratch`, with no hook yet."""
    if blocks.is_inside(config.data.cache_dir, config.output_dir):
        config = replace(config, data=replace(config.data, cache_dir=str(scratch / "data_cache")))
    config = replace(config, output_dir=str(scratch))
    with ranks.raise_on_all_ranks(InputError, "Reading the model's config"):
        model_config = model.model_config(config.model)
    job = trainer.prepare(config, model_config, [], StopSignals(), Display())
    job.bema.detach()
    job.bema = None
    return job


def _train(job: Job, options: Namespace, scratch: Path) -> dict[str, Any]:
    config = job.config
    measured = blocks.Job(
        label=f"{config.backend}, {Path(config.model or 'tiny').name}",
        averages=config.bema.averages(),
        attach=partial(trainer.attach_averages, job.backend, config=config),
        tokenizer=job.tokenizer,
    )
    steps, order = blocks.measure(measured, options, scratch), job.data.order(config.seed)
    malloc.keep_freed_memory()  # as the trainer's loop does
    # Not the job's own settings for metrics, which may name a W&B project.
    with MetricLogger(scratch, MetricsConfig(console_every=0, tensorboard=False)) as metrics:
        loop = Loop(job, StopSignals(), metrics, Display())
        try:
            next(steps)
            while True:
                rows = order.take(job.examples, config.global_batch_size)
                loop.step()
                steps.send(int(job.data.train.lengths(rows).sum()))
        except StopIteration as end:
            return end.value
