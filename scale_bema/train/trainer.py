"""One launch of a run, from its settings to its exported models."""

import sys
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
import yaml

from scale_bema import file_names
from scale_bema.averaging.average_set import AverageSet
from scale_bema.checkpoint import claim, steps
from scale_bema.errors import DamagedCheckpointError, InputError
from scale_bema.export import libraries
from scale_bema.export.earlier_outputs import withdraw_verdict
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import check_target, export
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, MERGED_MODEL
from scale_bema.hook import BEMA, attach, exporting
from scale_bema.hook.finish import finish
from scale_bema.metrics import MetricLogger
from scale_bema.parallel import launch, ranks
from scale_bema.provenance import redact, take_snapshot
from scale_bema.sharding import assembly, live
from scale_bema.text import first_few
from scale_bema.train import checkpoints as resume
from scale_bema.train import exact_match, lora, model, resolve
from scale_bema.train.backends.base import TrainBackend
from scale_bema.train.config import ResolvedConfig, RunConfig
from scale_bema.train.data import read_data
from scale_bema.train.evaluation import Interrupted, check_tune_examples
from scale_bema.train.job import Job
from scale_bema.train.loop import Loop
from scale_bema.train.preemption import StopSignals
from scale_bema.train.profiling import Profiler
from scale_bema.train.progress import Display

# JOINED train.results:
# The end of a run: its models, and the lines that say which to ship.


def check(job: Job) -> None:
    """Raise before the first step what `write` would after the last."""
    exporting.check(job.backend.adapter, job.tokenizer, job.folder / LIVE_MODEL)
    for name in (LIVE_MODEL, BEMA_MODEL) if job.bema else (LIVE_MODEL,):
        check_target(job.folder / name)
    if job.lora:
        check_target(job.folder / MERGED_MODEL)
        with ranks.raise_on_all_ranks():
            _merged_format(job)


def write(job: Job, loop: Loop, display: Display) -> None:
    """Under LoRA the folder to ship is `merged/`, since an adapter cannot say where a turn ends."""
    for evaluator in loop.evaluators:
        display.scores(evaluator.by_step, evaluator.metric, f"{len(evaluator.rows)} examples")
    display.say("Writing the models.")
    _export_live(job, LIVE_MODEL, job.model_format)
    if job.bema is None:
        if job.lora:
            _export_live(job, MERGED_MODEL, _merged_format(job))
        display.say(f"Ship {job.folder / (MERGED_MODEL if job.lora else LIVE_MODEL)}")
        return

    judge = loop.evaluators[-1 if job.config.exact_match.tunes else 0]
    merged = job.folder / MERGED_MODEL
    merge = partial(job.bema.export, merged, tokenizer=job.tokenizer, merge_adapter=True)
    verdict = finish(
        job.bema,
        job.folder,
        judge.for_tuning() if job.config.bema.tunes else "bema.tune is off",
        tokenizer=job.tokenizer,
        write_copies=merge if job.lora else None,
        ship=MERGED_MODEL if job.lora else None,
        progress=display.progress,
    )
    display.say("\n".join(verdict.lines(job.folder)))


def _export_live(job: Job, name: str, model_format: ModelFormat) -> None:
    adapter = job.backend.adapter
    pieces = [*map(assembly.finite, live.trained_shards(adapter)), *live.unaveraged_shards(adapter)]
    export(job.folder / name, pieces, model_format, ExportRecord("live", job.step))


def _merged_format(job: Job) -> ModelFormat:
    return format_for(job.backend.adapter.exported_model, job.tokenizer, merge_adapter=True)


# JOINED train.run:
# One launch of a run, from its settings to its exported models.


def train(config: RunConfig, signals: StopSignals | None = None) -> dict[str, float] | None:
    """Train or resume. Returns the final held-out losses, or None if the run stopped early."""
    launch.start(timedelta(minutes=config.distributed_timeout_minutes))
    transformers.logging.disable_progress_bar()
    display, path = Display(), resolve.output_dir(config)
    profiler = Profiler(config.profile, path, ranks.rank(), ranks.world_size())
    with ranks.raise_on_all_ranks(InputError, "Reading the model's config"):
        model_config = model.model_config(config.model)
        # A layout that cannot work is refused before a folder is made for it.
        resumes = bool(steps.checkpoints(path / file_names.CHECKPOINTS))
        resolve.resolve(config, ranks.world_size(), model_config, resumes=resumes)

    with claim.claimed(path) as checkpoints, libraries.restricted(config.backend.may_fetch):
        config, signals = replace(config, output_dir=str(path)), signals or StopSignals()
        try:
            job = prepare(config, model_config, checkpoints, signals, display)
        except Interrupted:  # while reading the data; the folder is marked
            return None
        settings = job.config.as_settings()
        snapshot = take_snapshot(
            path / file_names.CODE,
            config.snapshot,
            source=Path(getattr(sys.modules["__main__"], "__file__", None) or __file__),
            run_config=settings,
            layout=asdict(job.config.layout),
            exclude=[path],
        )
        metrics = MetricLogger(
            path,
            config.metrics,
            resume_step=job.step,
            snapshot=snapshot,
            run_config=settings,
            echo=display.say,
        )
        try:
            with metrics:
                loop = Loop(job, signals, metrics, display)
                with profiler:
                    loop.run(profiler)
                write(job, loop, display)
        except Interrupted:
            if ranks.rank() == 0:
                (path / file_names.STOPPED).touch()
            display.say(f"Saved and stopped at step {job.step}. The same command goes on from it.")
            return None
        return loop.evaluators[0].by_step[job.step]


def prepare(
    asked: RunConfig,
    model_config: Any,
    checkpoints: list[Path],
    signals: StopSignals,
    display: Display,
) -> Job:
    """Check everything that can be checked, and only then load the model."""
    path = resolve.output_dir(asked)
    start = resume.Resume(path, checkpoints, asked.resume_from)
    start.obeyed()  # refused now, not after the model is loaded
    earlier = start.saved.run if start.saved else None
    display.say("Reading the data.")
    tokenizer, data, data_settings = read_data(asked, model_config, start, signals, display.say)
    asked = replace(asked, data=data_settings)
    complete = partial(resolve.resolve, asked, ranks.world_size(), model_config, resumes=start.own)
    config, notes = complete(earlier, len(data.train))
    check_tune_examples(config.bema, len(data.eval))  # refused now, not after training
    notes += exact_match.check(config, tokenizer, data)
    if start.saved:
        lora.check_same_adapters(start.saved, config)
        resume.check_resumable(start.saved, config, data, own=start.own)
    elif ranks.rank() == 0 and (path / file_names.METRICS).exists():
        notes.append(f"The earlier attempt in {path} left no checkpoint: starting from step 0.")
    notes.append(
        f"Training {config.model or 'the tiny default model'} in {config.precision} with "
        f"{config.describe_engine()}: {config.steps} steps of {config.global_batch_size} "
        f"examples, lr {config.lr:g}, in {config.output_dir}."
    )
    for line in (*data.notes, *notes):
        display.say(line)

    display.say("Loading the model.")
    longest = data.eval.lengths(np.arange(len(data.eval))).max(initial=data.longest)
    backend = build_backend(config, model_config, int(longest))
    ranks.set_timeout_on_all_groups(timedelta(minutes=config.distributed_timeout_minutes))
    # A resumed run goes on unpacked: its config.yaml may say `packing: true` though nobody asked.
    if (asked.packing or asked.max_tokens_per_micro_batch) and not start.saved:
        backend.batching.require_packing()
    for line in backend.notes:
        display.say(line)
    if added := model.add_stop_ids(backend.adapter.exported_model, data.stop_ids):
        names = first_few(tokenizer.convert_ids_to_tokens(added))
        display.say(f"The exported models will also stop generating at {names}.")
    model_format = format_for(backend.adapter.exported_model, tokenizer)
    job = Job(config, path, data, tokenizer, model_config, backend, model_format)
    job.lora = lora.record(config, backend.adapter)
    while True:
        try:
            notes = _restore(job, start)
            break
        except DamagedCheckpointError as damage:
            start.step_back(damage)
        assert start.saved is not None
        # An older checkpoint may be from before the average began.
        job.config, _ = complete(start.saved.run, len(data.train))
        resume.check_resumable(start.saved, job.config, data, own=True)
    for line in (*start.finish(), *notes):
        display.say(line)
    job.config = replace(job.config, **backend.batching.as_settings())
    check(job)
    if job.step < job.config.steps:
        withdraw_verdict(path / file_names.BEMA_MODEL)
    text = yaml.safe_dump(redact(job.config.as_settings()), sort_keys=False, allow_unicode=True)
    claim.write_text(path / file_names.CONFIG, claim.CONFIG_HEADER + text)
    return job


def _restore(job: Job, start: resume.Resume) -> list[str]:
    """Load the checkpoint, if there is one, and attach the averages. Returns notes."""
    if job.bema:  # of a checkpoint that was damaged
        job.bema.detach()
    job.resumed_from = start.obeyed()
    if start.saved:
        lora.check_same_base(start.saved, job.config, job.lora)
        resume.restore_training(job, start.saved)
        job.saved_step = job.step if start.own else None
    if not (averages := job.config.bema.averages()):
        return []
    job.bema = attach_averages(job.backend, averages, job.config)
    notes = resume.restore_average(job.bema, start.saved) if start.saved else []
    memory = f"The averages take {4 * len(job.bema.averages.state_names)} bytes a trained weight."
    return [memory, *notes]


def attach_averages(backend: TrainBackend, averages: AverageSet, config: ResolvedConfig) -> BEMA:
    return attach(
        backend.adapter,
        averages.main,
        extra=averages.extra,
        offload=config.bema.offload,
        step=backend.adapter.applied_steps() or 0,
    )


def build_backend(config: ResolvedConfig, model_config: Any, longest: int) -> TrainBackend:
    with model.pretrained(config.model, config.seed) as source:
        try:
            return config.backend.build(config, source, model_config, longest)
        except ModuleNotFoundError as error:
            if error.name != config.engine:
                raise
            raise InputError(
                f"--engine {config.engine} is not installed. Install scale_bema with its "
                f"`{config.engine}` extra."
            ) from error
