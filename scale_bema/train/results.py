"""The end of a run: its models, its tuning, and the lines that say which to ship."""

from scale_bema.averaging.choice import Choice
from scale_bema.export.model_format import ModelFormat, format_for
from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import check_target, export
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, MERGED_MODEL
from scale_bema.hook import BEMA, exporting, shipping, tuning
from scale_bema.hook.measurements import reported
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly, live
from scale_bema.train.display import Display
from scale_bema.train.evaluation import Evaluator
from scale_bema.train.job import Job
from scale_bema.train.loop import Loop

LIVE = Choice("live")


def check(job: Job) -> None:
    """Raise before the first step what `finish` would after the last."""
    exporting.check(job.backend.adapter, job.tokenizer, job.folder / LIVE_MODEL)
    for name in (LIVE_MODEL, BEMA_MODEL) if job.bema else (LIVE_MODEL,):
        check_target(job.folder / name)
    if job.lora:
        check_target(job.folder / MERGED_MODEL)
        with ranks.raise_on_all_ranks():
            _merged_format(job)


def finish(job: Job, loop: Loop, display: Display) -> None:
    _export_live(job, LIVE_MODEL, job.model_format)
    for evaluator in loop.evaluators:
        display.scores(evaluator.by_step, evaluator.metric, f"{len(job.data.eval)} examples")
    display.say(f"Live weights: {job.folder / LIVE_MODEL}")
    best = _finish_averages(job, job.bema, loop, display) if job.bema else LIVE
    if job.lora:
        _export_merged(job, best)
        display.say(
            f"Those are adapters. The whole model, with the best of them merged in, is "
            f"{job.folder / MERGED_MODEL}."
        )


def _finish_averages(job: Job, bema: BEMA, loop: Loop, display: Display) -> Choice:
    """Returns the weights to ship."""
    judge = loop.evaluators[-1 if job.config.exact_match.tunes else 0]
    scores = judge.by_step[job.step]
    bema.export(job.folder / BEMA_MODEL, tokenizer=job.tokenizer)
    display.say(f"Averaged weights: {job.folder / BEMA_MODEL}")
    warning = shipping.bema_warning(
        job.folder,
        scores[bema.config.method],
        scores["live"],
        judge.metric,
        maximize=judge.maximize,
    )
    if job.config.bema.tunes:
        best, lines = _tune(job, bema, loop, judge, display)
    else:
        best, lines = LIVE if warning else Choice(), []
    if warning:
        cure = " To search for better ones without training again, turn on --bema.tune."
        display.say(f"Warning: {warning}{'' if job.config.bema.tunes else cure}")
    for line in (*shipping.stale_notes(job.folder, bema.step), *lines):
        display.say(line)
    return best


def _tune(
    job: Job, bema: BEMA, loop: Loop, judge: Evaluator, display: Display
) -> tuple[Choice, list[str]]:
    count, live_folder = judge.tuning_examples, job.folder / LIVE_MODEL

    def live_beats(name: str, scores: dict[str, float]) -> bool:
        return scores["live"] > scores[name] if judge.maximize else scores["live"] < scores[name]

    def skip(why: str) -> tuple[Choice, list[str]]:
        lines = shipping.ship_untuned(bema, job.folder, why, job.tokenizer, checked=True)
        if "power" not in (scores := judge.by_step[job.step]):
            return LIVE, lines
        if count and live_beats("power", scores):
            return LIVE, [*lines[:-1], f"Ship {live_folder}: it beat the power average."]
        return Choice("power"), lines

    if not count:
        return skip("one held-out example is too few")
    if why := shipping.why_not_tune(job.folder):
        return skip(why)
    try:
        found = tuning.tune(
            bema.averages, bema.progress, lambda c: judge.choosing(c).mean, maximize=judge.maximize
        )
    except tuning.NoFiniteScore:
        return skip("no weights have a finite held-out loss")
    loop.evaluate({"tuned": found.best})
    choices = reported(bema) | {"tuned": found.best}
    unseen = {name: judge.unseen(choice).mean for name, choice in choices.items()}
    others = len(job.data.eval) - count
    outcome = shipping.Outcome(found, job.step, count, others, unseen, judge.metric, judge.maximize)
    display.scores({job.step: unseen}, judge.metric, f"the {others} that took no part in tuning")
    lines = shipping.ship_tuned(bema, job.folder, outcome, job.tokenizer, str(live_folder))
    return LIVE if live_beats("tuned", unseen) else found.best, lines


def _export_live(job: Job, name: str, model_format: ModelFormat) -> None:
    adapter = job.backend.adapter
    pieces = [*map(assembly.finite, live.trained_shards(adapter)), *live.unaveraged_shards(adapter)]
    export(job.folder / name, pieces, model_format, ExportRecord("live", job.step))


def _export_merged(job: Job, choice: Choice) -> None:
    if job.bema:
        job.bema.export(
            job.folder / MERGED_MODEL, choice, tokenizer=job.tokenizer, merge_adapter=True
        )
    else:
        _export_live(job, MERGED_MODEL, _merged_format(job))


def _merged_format(job: Job) -> ModelFormat:
    return format_for(job.backend.adapter.exported_model, job.tokenizer, merge_adapter=True)
