"""Saving a run, and going on from where it was saved."""

from scale_bema.averaging.average_set import AverageSet
from scale_bema.checkpoint import atomic
from scale_bema.data import Data
from scale_bema.errors import CheckpointError, InputError
from scale_bema.file_names import AVERAGE_STATE, CHECKPOINTS
from scale_bema.hook import BEMA
from scale_bema.parallel import ranks
from scale_bema.run_folder import steps, trainer_state
from scale_bema.run_folder.trainer_state import RunRecord, TrainerCheckpoint
from scale_bema.train.config import ResolvedConfig
from scale_bema.train.job import Job
from scale_bema.train.resolve import IDENTITY


def save(job: Job) -> None:
    """Write the job's present step, and only then delete the checkpoints that are too old."""
    if job.saved_step == job.step:
        return
    root, backend = job.folder / CHECKPOINTS, job.backend
    record = RunRecord(
        step=job.step,
        examples=job.examples,
        data=job.data.fingerprint,
        settings={name: getattr(job.config, name) for name in IDENTITY},
        optimization=job.config.backend.optimization(),
        bema=job.bema.averages.as_json() if job.bema else None,
        counters=backend.counters(),
        encoding=job.data.encoding,
    )
    with atomic.staged(steps.folder_for(root, job.step)) as staging:
        states = backend.optimizer_states()
        trainer_state.write(staging, backend.adapter, states, job.model_format, record)
        if job.bema:
            job.bema.save(staging / AVERAGE_STATE)
    job.saved_step = job.step
    with ranks.raise_on_all_ranks(CheckpointError, f"Deleting old checkpoints in {root}"):
        if ranks.rank() == 0:
            for old in [*steps.checkpoints(root).values()][: -job.config.keep_checkpoints]:
                atomic.remove(old)


def check_resumable(
    saved: TrainerCheckpoint, config: ResolvedConfig, data: Data, *, own: bool
) -> None:
    """Raise if `config` describes another run. `own` is False for `--resume_from`."""
    record = saved.run
    changes = [
        f"{name} was {value} and is now {getattr(config, name)}"
        for name, value in record.settings.items()
        if value != getattr(config, name) and (own or name == "engine")
    ]
    default = {"optimizer.type": "adamw"}  # a record may name it or leave it out
    before, now = default | record.optimization, default | config.backend.optimization()
    changes += [
        f"{name} was {before.get(name)} and is now {now.get(name)}"
        for name in before | now
        if before.get(name) != now.get(name) and (own or name == "optimizer.type")
    ]
    if own and not data.matches(record.data):
        changes.append("the tokenised training data differs")
    if own and record.bema and not config.bema.enabled:
        changes.append("it had --bema, whose average would be lost")
    if record.bema and (averages := config.bema.averages()):
        changes += [f"bema.{c}" for c in averages.changes_since(AverageSet.from_json(record.bema))]
    if changes:
        raise InputError(
            f"{saved.path} belongs to a run with other settings: {'; '.join(changes)}. Use those "
            f"settings to go on with it, or another --output_dir for a new run."
        )
    if record.step > config.steps:
        raise InputError(f"{saved.path} is past the end of this run of {config.steps} steps.")


def restore_average(bema: BEMA, saved: TrainerCheckpoint) -> str | None:
    """Returns a note if there is no average to restore."""
    if saved.run.bema is None:
        step = max(saved.run.step, bema.config.update_after)
        return f"The checkpoint has no BEMA state, so the average starts at step {step}."
    bema.load(saved.path / AVERAGE_STATE)
    started, companion_started = bema.progress.origin, bema.progress.companion_origin
    if bema.averages.companion and started is not None and companion_started is None:
        return f"The power average for tuning covers only the steps after {saved.run.step}."
    return None
