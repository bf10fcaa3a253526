"""Saving a run, and going on from where it was saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scale_bema.averaging.average_set import AverageSet
from scale_bema.checkpoint import atomic
from scale_bema.checkpoint.store import Store
from scale_bema.errors import CheckpointError, InputError
from scale_bema.file_names import AVERAGE_STATE, CHECKPOINTS
from scale_bema.hook import BEMA
from scale_bema.parallel import ranks
from scale_bema.run_folder import steps, trainer_state
from scale_bema.train.backends.deepspeed import settings as deepspeed_settings
from scale_bema.train.job import Job
from scale_bema.train.resolve import IDENTITY
from scale_bema.train.settings import RunConfig


@dataclass(frozen=True)
class Saved:
    """A checkpoint that every rank has opened."""

    path: Path
    state: Store

    @classmethod
    def open(cls, path: Path) -> "Saved":
        with ranks.raise_on_all_ranks(CheckpointError, f"Reading {path}"):
            state = trainer_state.open_state(path)
        return cls(path, state)

    @property
    def record(self) -> dict[str, Any]:
        return trainer_state.run_record(self.state)


def save(job: Job) -> None:
    """Write the job's present step, and only then delete the checkpoints that are too old."""
    if job.saved_step == job.step:
        return
    root, backend = job.folder / CHECKPOINTS, job.backend
    record = {
        "step": job.step,
        "examples": job.examples,
        "data": job.data.fingerprint,
        "settings": {name: getattr(job.config, name) for name in IDENTITY},
        "optimization": _optimization(job.config),
        "bema": job.bema and job.bema.family.as_json(),
        "counters": backend.counters(),
    }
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


def check_resumable(saved: Saved, config: RunConfig, fingerprint: str, *, own: bool) -> None:
    """Raise if `config` describes another run. `own` is False for `--resume_from`."""
    record = saved.record
    changes = [
        f"{name} was {value} and is now {getattr(config, name)}"
        for name, value in record["settings"].items()
        if value != getattr(config, name) and (own or name == "engine")
    ]
    before, now = record["optimization"], _optimization(config)
    changes += [
        f"{name} was {before.get(name)} and is now {now.get(name)}"
        for name in before | now
        if before.get(name) != now.get(name) and (own or name == "optimizer.type")
    ]
    if own and record["data"] != fingerprint:
        changes.append("the tokenised training data differs")
    if own and record["bema"] and not config.bema.enabled:
        changes.append("it had --bema, whose average would be lost")
    if record["bema"] and (family := config.bema.family()):
        changes += [f"bema.{c}" for c in family.changes_since(AverageSet.from_json(record["bema"]))]
    if changes:
        raise InputError(
            f"{saved.path} belongs to a run with other settings: {'; '.join(changes)}. Use those "
            f"settings to go on with it, or another --output_dir for a new run."
        )
    if record["step"] > config.steps:
        raise InputError(f"{saved.path} is past the end of this run of {config.steps} steps.")


def _optimization(config: RunConfig) -> dict[str, Any]:
    return deepspeed_settings.optimization(deepspeed_settings.read_json(config))


def restore_training(job: Job, saved: Saved) -> None:
    backend = job.backend
    trainer_state.restore(saved.state, backend.adapter, backend.optimizer_states())
    backend.load_counters(saved.record["counters"])
    job.step, job.examples = saved.record["step"], saved.record["examples"]


def restore_average(bema: BEMA, saved: Saved) -> str | None:
    """Returns a note if there is no average to restore."""
    if saved.record["bema"] is None:
        step = max(saved.record["step"], bema.config.update_after)
        return f"The checkpoint has no BEMA state, so the average starts at step {step}."
    bema.load(saved.path / AVERAGE_STATE)
    return None
