"""The end of a run: its models, and the lines that say which to ship."""

from functools import partial

from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import check_target, export
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, MERGED_MODEL
from scale_bema.hook import exporting
from scale_bema.hook.finish import finish
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly, live
from scale_bema.train.display import Display
from scale_bema.train.job import Job
from scale_bema.train.loop import Loop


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
