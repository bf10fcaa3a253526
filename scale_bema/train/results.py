"""The end of a run: its models, its tuning, and the lines that say which to ship."""

from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import check_target, export
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL
from scale_bema.hook import BEMA, exporting, shipping, tuning
from scale_bema.hook.measurements import reported
from scale_bema.sharding import assembly, live
from scale_bema.train.display import Display
from scale_bema.train.job import Job
from scale_bema.train.loop import Loop


def check(job: Job) -> None:
    """Raise before the first step what `finish` would after the last."""
    exporting.check(job.backend.adapter, job.tokenizer, job.folder / LIVE_MODEL)
    for name in (LIVE_MODEL, BEMA_MODEL) if job.bema else (LIVE_MODEL,):
        check_target(job.folder / name)


def finish(job: Job, loop: Loop, display: Display) -> None:
    adapter, bema, losses = job.backend.adapter, job.bema, loop.held_out[job.step]
    pieces = [*map(assembly.finite, live.trained_shards(adapter)), *live.unaveraged_shards(adapter)]
    export(job.folder / LIVE_MODEL, pieces, job.model_format, ExportRecord("live", job.step))
    display.losses(loop.held_out, f"{len(job.data.eval)} examples")
    display.say(f"Live weights: {job.folder / LIVE_MODEL}")
    if bema is None:
        return
    bema.export(job.folder / BEMA_MODEL, tokenizer=job.tokenizer)
    display.say(f"Averaged weights: {job.folder / BEMA_MODEL}")
    lines = _tune(job, bema, loop, display) if job.config.bema.tunes else []
    if warning := shipping.bema_warning(job.folder, losses[bema.config.method], losses["live"]):
        cure = " To search for better ones without training again, turn on --bema.tune."
        display.say(f"Warning: {warning}{'' if job.config.bema.tunes else cure}")
    for line in (*shipping.stale_notes(job.folder, bema.step), *lines):
        display.say(line)


def _tune(job: Job, bema: BEMA, loop: Loop, display: Display) -> list[str]:
    def skip(why: str) -> list[str]:
        lines = shipping.ship_untuned(bema, job.folder, why, job.tokenizer, checked=True)
        losses = loop.held_out[job.step]
        if count and losses.get("power", 0) > losses["live"]:
            lines[-1] = f"Ship {job.folder / LIVE_MODEL}: it beat the power average."
        return lines

    evaluator, count = loop.evaluator, loop.evaluator.tuning_examples
    if not count:
        return skip("one held-out example is too few")
    if why := shipping.why_not_tune(job.folder):
        return skip(why)
    try:
        found = tuning.tune(bema.averages, bema.progress, lambda c: evaluator.choosing(c).mean)
    except tuning.NoFiniteScore:
        return skip("no weights have a finite held-out loss")
    loop.record({"tuned": evaluator.held_out(found.best)})
    choices = reported(bema) | {"tuned": found.best}
    unseen = {name: evaluator.unseen(choice).mean for name, choice in choices.items()}
    outcome = shipping.Outcome(found, job.step, count, len(job.data.eval) - count, unseen)
    display.losses({job.step: unseen}, f"the {outcome.unseen_examples} that took no part in tuning")
    return shipping.ship_tuned(
        bema, job.folder, outcome, job.tokenizer, f"{job.folder / LIVE_MODEL}"
    )
