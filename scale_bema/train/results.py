"""The models that a finished run leaves."""

from collections.abc import Mapping

from scale_bema.averaging.tuning import Tuning
from scale_bema.checkpoint import assembly, live
from scale_bema.checkpoint.export import export
from scale_bema.train import tuned
from scale_bema.train.display import Display
from scale_bema.train.job import Job


def write(job: Job, losses: Mapping[str, float], tuning: Tuning | None, display: Display) -> None:
    adapter = job.learner.adapter
    pieces = [*map(assembly.finite, live.trained_pieces(adapter)), *live.unaveraged_pieces(adapter)]
    export(job.folder / "model", pieces, job.model_format, {"weights": "live", "step": job.step})
    display.say(f"Live weights: {job.folder / 'model'}")
    if job.bema is None:
        return
    job.bema.export(job.folder / "bema", tokenizer=job.tokenizer)
    display.say(f"Averaged weights: {job.folder / 'bema'}")
    if tuning is not None:
        job.bema.export(job.folder / "tuned", tuning.best, tokenizer=job.tokenizer)
        winner = tuned.write_record(job.folder, tuning, job.step, len(job.tuning_examples))
        display.say(f"Tuned weights, which are {winner}: {job.folder / 'tuned'}")
    elif losses[job.bema.config.method] > min(losses.values()):
        display.say(
            "bema/ does not have the lowest loss of these. To search for the best weights without "
            "training again, repeat the command with --bema.tune."
        )
