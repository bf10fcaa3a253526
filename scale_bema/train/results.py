"""The models that a finished run leaves."""

from collections.abc import Mapping

from scale_bema.export.record import ExportRecord
from scale_bema.export.writer import export
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, TUNED_MODEL
from scale_bema.sharding import assembly, live
from scale_bema.train.display import Display
from scale_bema.train.job import Job
from scale_bema.train.tuned import Tuned, write_record


def write(job: Job, losses: Mapping[str, float], tuned: Tuned | None, display: Display) -> None:
    if tuned is not None:
        others = len(job.data.eval) - tuned.examples
        display.losses({job.step: tuned.unseen}, f"the {others} that took no part in tuning")
    adapter = job.backend.adapter
    pieces = [*map(assembly.finite, live.trained_shards(adapter)), *live.unaveraged_shards(adapter)]
    export(job.folder / LIVE_MODEL, pieces, job.model_format, ExportRecord("live", job.step))
    display.say(f"Live weights: {job.folder / LIVE_MODEL}")
    if job.bema is None:
        return
    job.bema.export(job.folder / BEMA_MODEL, tokenizer=job.tokenizer)
    display.say(f"Averaged weights: {job.folder / BEMA_MODEL}")
    if tuned is not None:
        job.bema.export(job.folder / TUNED_MODEL, tuned.tuning.best, tokenizer=job.tokenizer)
        winner = write_record(job.folder, tuned, job.step)
        display.say(f"Tuned weights, which are {winner}: {job.folder / TUNED_MODEL}")
        if tuned.unseen["tuned"] > tuned.unseen["live"]:
            display.say(
                "They lost to the live weights on the examples that took no part in tuning. "
                "Use model/, or raise bema.tune_examples."
            )
    elif losses[job.bema.config.method] > min(losses.values()):
        display.say(
            "bema/ does not have the lowest loss of these. To search for the best weights without "
            "training again, repeat the command with --bema.tune."
        )
