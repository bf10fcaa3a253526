"""One launch of a run, from its settings to its exported models. Every rank runs all of it.

`train` claims the run's folder, `prepare` reads the data and builds or restores the job, `Loop`
trains, and `_write_models` says which weights to ship.
"""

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
from scale_bema.export.earlier_outputs import check_target, withdraw_verdict
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import export
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, MERGED_MODEL
from scale_bema.hook import BEMA, attach, exporting
from scale_bema.hook.finish import finish
from scale_bema.metrics import MetricLogger
from scale_bema.parallel import launch, ranks
from scale_bema.provenance import redact, take_snapshot
from scale_bema.sharding import assembly, live
from scale_bema.text import first_few
from scale_bema.train import lora, model
from scale_bema.train.backends.base import TrainBackend
from scale_bema.train.backends.deepspeed.settings import DeepSpeedSettings
from scale_bema.train.backends.megatron.settings import MegatronSettings
from scale_bema.train.checkpoints import Resume, check_resumable, restore_average
from scale_bema.train.config import RunConfig
from scale_bema.train.data import read_data
from scale_bema.train.evaluation import Evaluator, check_exact_match
from scale_bema.train.job import Job
from scale_bema.train.loop import Loop
from scale_bema.train.preemption import Interrupted, StopSignals
from scale_bema.train.progress import Display, Profiler
from scale_bema.train.resolve import ResolvedConfig, resolve
from scale_bema.train.run_name import output_dir, refuse_restart_of_older_run


def train(config: RunConfig, signals: StopSignals | None = None) -> dict[str, float] | None:
    """Train or resume. Returns the final held-out losses, or None if the run stopped early."""
    launch.start(timedelta(minutes=config.distributed_timeout_minutes))
    transformers.logging.disable_progress_bar()
    display, folder = Display(), output_dir(config)
    profiler = Profiler(config.profile, folder, ranks.rank(), ranks.world_size())
    with ranks.raise_on_all_ranks(InputError, "Reading the model's config"):
        model_config = model.model_config(config.model)
        if ranks.rank() == 0:
            as_resumed, _ = resolve(config, ranks.world_size(), model_config, resumes=True)
            refuse_restart_of_older_run(config, as_resumed)
        # Settings that cannot work are refused before a folder is made for them.
        resumes = bool(steps.checkpoints(folder / file_names.CHECKPOINTS))
        resolve(config, ranks.world_size(), model_config, resumes=resumes)

    with (
        claim.claimed(folder) as checkpoints,
        libraries.restricted_kernels(config.backend.may_fetch),
    ):
        signals = signals or StopSignals()
        try:
            job = prepare(config, model_config, checkpoints, signals, display)
        except Interrupted:  # by `read_data`, which has marked the folder as stopped
            return None
        settings = job.config.as_settings()
        snapshot = take_snapshot(
            folder / file_names.CODE,
            config.snapshot,
            source=Path(getattr(sys.modules["__main__"], "__file__", None) or __file__),
            run_config=settings,
            layout=asdict(job.config.layout),
            exclude=[folder],
        )
        metrics = MetricLogger(
            folder,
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
                _write_models(job, loop.evaluators, display)
        except Interrupted:
            if ranks.rank() == 0:
                (folder / file_names.STOPPED).touch()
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
    """A job that is ready for its next step. `checkpoints` are the run's own, newest first."""
    # Check all that can be checked before loading the model, which may take minutes.
    folder = output_dir(asked)
    resume = Resume(folder, checkpoints, asked.resume_from)
    resume.resume_from_history()  # raises if `--resume_from` would be ignored
    display.say("Reading the data.")
    tokenizer, data, data_settings = read_data(asked, model_config, resume, signals, display.say)
    asked = replace(asked, data=data_settings, output_dir=str(folder))
    resolve_from = partial(resolve, asked, ranks.world_size(), model_config, resumes=resume.own)
    config, notes = resolve_from(resume.saved.run if resume.saved else None, len(data.train))
    if (count := config.bema.tune_examples) and count >= len(data.eval):
        raise InputError(
            f"Tuning takes {count} of the {len(data.eval)} held-out examples, which leaves none to "
            f"test its result on. Hold out more, or lower bema.tune_examples."
        )
    notes += check_exact_match(config, tokenizer, data)
    if resume.saved:
        lora.check_same_adapters(resume.saved, config)
        check_resumable(resume.saved, config, data, own=resume.own)
    elif ranks.rank() == 0 and (folder / file_names.METRICS).exists():
        notes.append(f"The earlier attempt in {folder} left no checkpoint: starting from step 0.")
    notes.append(
        f"Training {config.model or 'the tiny default model'} in {config.precision} with "
        f"{config.describe_engine()}: {config.steps} steps of {config.global_batch_size} "
        f"examples, lr {config.lr:g}, in {config.output_dir}."
    )
    display.say(*data.notes, *notes)

    display.say("Loading the model.")
    longest = data.eval.lengths(np.arange(len(data.eval))).max(initial=data.longest)
    backend = build_backend(config, model_config, int(longest))
    ranks.set_timeout_on_all_groups(timedelta(minutes=config.distributed_timeout_minutes))
    # Not on a resume, where `packing: true` may come from config.yaml and not from the user.
    if (asked.packing or asked.max_tokens_per_micro_batch) and not resume.saved:
        backend.batching.require_packing()
    display.say(*backend.notes)
    if added := model.add_stop_ids(backend.adapter.exported_model, data.stop_ids):
        names = first_few(tokenizer.convert_ids_to_tokens(added))
        display.say(f"The exported models will also stop generating at {names}.")
    model_format = format_for(backend.adapter.exported_model, tokenizer)
    job = Job(config, folder, data, tokenizer, model_config, backend, model_format)
    job.lora = lora.lora_record(config, backend.adapter)

    # Some damage shows only while a checkpoint loads. The one before it is then tried.
    while True:
        try:
            notes = _restore(job, resume)
            break
        except DamagedCheckpointError as damage:
            resume.step_back(damage)
        assert resume.saved is not None
        # An older checkpoint may be from before the average began.
        job.config, _ = resolve_from(resume.saved.run, len(data.train))
        check_resumable(resume.saved, job.config, data, own=True)
    display.say(*resume.set_damaged_aside(), *notes)

    job.config = replace(job.config, **backend.batching.as_settings())
    _check_exports(job)
    if job.step < job.config.steps:  # an extended run's bema/ is no longer the one to ship
        withdraw_verdict(folder / BEMA_MODEL)
    text = yaml.safe_dump(redact(job.config.as_settings()), sort_keys=False, allow_unicode=True)
    claim.write_text(folder / file_names.CONFIG, claim.CONFIG_HEADER + text)
    return job


def build_backend(config: ResolvedConfig, model_config: Any, longest: int) -> TrainBackend:
    """Load the model under its engine. `longest` is the length of the run's longest example."""
    with model.pretrained(config.model, config.seed) as source:
        try:
            # Each engine is an optional extra, so only the chosen one is imported.
            if isinstance(config.backend, DeepSpeedSettings):
                from scale_bema.train.backends.deepspeed.backend import DeepSpeedBackend

                return DeepSpeedBackend(config, config.backend, source, model_config, longest)
            assert isinstance(config.backend, MegatronSettings)
            from scale_bema.train.backends.megatron.backend import MegatronBackend

            return MegatronBackend(config, config.backend, source, model_config, longest)
        except ModuleNotFoundError as error:
            if error.name != config.engine:
                raise
            raise InputError(
                f"--engine {config.engine} is not installed. Install scale_bema with its "
                f"`{config.engine}` extra."
            ) from error


def attach_averages(backend: TrainBackend, averages: AverageSet, config: ResolvedConfig) -> BEMA:
    return attach(
        backend.adapter,
        averages.main,
        extra=averages.extra,
        offload=config.bema.offload,
        step=backend.adapter.applied_steps() or 0,
    )


def _restore(job: Job, resume: Resume) -> list[str]:
    """Load the checkpoint, if there is one, and attach the averages. Returns notes."""
    if job.bema:  # attached for a checkpoint that turned out to be damaged
        job.bema.detach()
    job.resume_from_history = resume.resume_from_history()
    if saved := resume.saved:
        lora.check_same_base(saved, job.config, job.lora)
        saved.restore(job.backend.adapter, job.backend.optimizer_states())
        job.backend.load_counters(saved.run.counters)
        job.step, job.examples = saved.run.step, saved.run.examples
        job.saved_step = job.step if resume.own else None
    if not (averages := job.config.bema.averages()):
        return []
    # After the weights are loaded, so that an average which starts here starts from them.
    job.bema = attach_averages(job.backend, averages, job.config)
    notes = restore_average(job.bema, saved) if saved else []
    memory = f"The averages take {4 * len(job.bema.averages.state_names)} bytes a trained weight."
    return [memory, *notes]


def _check_exports(job: Job) -> None:
    """Raise now, before training, the errors that `_write_models` would raise after it."""
    exporting.check(job.backend.adapter, job.tokenizer, job.folder / LIVE_MODEL)
    for name in (LIVE_MODEL, BEMA_MODEL) if job.bema else (LIVE_MODEL,):
        check_target(job.folder / name)
    if job.lora:
        check_target(job.folder / MERGED_MODEL)
        with ranks.raise_on_all_ranks():
            _merged_format(job)


def _write_models(job: Job, evaluators: list[Evaluator], display: Display) -> None:
    """Write `model/` and, after tuning, `bema/`. The last lines say which folder to ship.

    Under LoRA they name `merged/`, since an adapter cannot record the tokens that end a turn.
    """
    for evaluator in evaluators:
        display.scores(evaluator.by_step, evaluator.metric, f"{len(evaluator.rows)} examples")
    display.say("Writing the models.")
    _export_live(job, LIVE_MODEL, job.model_format)
    if job.bema is None:
        if job.lora:
            _export_live(job, MERGED_MODEL, _merged_format(job))
        display.say(f"Ship {job.folder / (MERGED_MODEL if job.lora else LIVE_MODEL)}")
        return

    evaluator = evaluators[-1 if job.config.exact_match.tunes else 0]
    merged = job.folder / MERGED_MODEL
    merge = partial(job.bema.export, merged, tokenizer=job.tokenizer, merge_adapter=True)
    verdict = finish(
        job.bema,
        job.folder,
        evaluator.for_tuning() if job.config.bema.tunes else "bema.tune is off",
        tokenizer=job.tokenizer,
        write_copies=merge if job.lora else None,
        ship=MERGED_MODEL if job.lora else None,
        progress=display.progress,
    )
    display.say(*verdict.lines(job.folder))


def _export_live(job: Job, name: str, model_format: ModelFormat) -> None:
    adapter = job.backend.adapter
    pieces = [*map(assembly.finite, live.trained_shards(adapter)), *live.unaveraged_shards(adapter)]
    export(job.folder / name, pieces, model_format, ExportRecord("live", job.step))


def _merged_format(job: Job) -> ModelFormat:
    return format_for(job.backend.adapter.exported_model, job.tokenizer, merge_adapter=True)
