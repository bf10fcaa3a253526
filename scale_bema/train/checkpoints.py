"""Saving a run, and choosing and restoring the checkpoint that it resumes from.

The checkpoint's format is in `scale_bema.checkpoint`. Every rank calls every method here.
"""

import copy
import tempfile
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

from scale_bema.averaging.average_set import AverageSet
from scale_bema.checkpoint import atomic, claim, steps, trainer_state
from scale_bema.checkpoint.saver import Groups, Saver
from scale_bema.checkpoint.store import Store
from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.checkpoint.trainer_state import ModelDescription, RunRecord, TrainerCheckpoint
from scale_bema.data import Data
from scale_bema.errors import CheckpointError, DamagedCheckpointError, InputError, ScaleBemaError
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.writer import main_dtype
from scale_bema.file_names import AVERAGE_STATE, CHECKPOINTS, CONFIG
from scale_bema.hook import BEMA, saved_state
from scale_bema.parallel import ranks
from scale_bema.sharding import assembly, live
from scale_bema.sharding.adapter import Adapter
from scale_bema.train import config_file
from scale_bema.train.job import Job
from scale_bema.train.resolve import ResolvedConfig
from scale_bema.train.settings import FIXED_ON_RESUME

EARLIER_MAX_LENGTH = 1024
"""The default of `data.max_length` in earlier releases."""


class Checkpointer:
    """Writes a job's checkpoints. Leaving its `with` block waits for the last write."""

    def __init__(self, job: Job) -> None:
        self._job, self.saver = job, Saver()
        if job.config.async_save:  # connect now, so that a network problem shows at the start
            self.saver.connect(timedelta(minutes=job.config.distributed_timeout_minutes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # A failed write has been logged, and must not hide the error that ends the run.
        with suppress(*([ScaleBemaError] if kind else [])):
            self.saver.close()

    def save(self, *, blocking: bool) -> None:
        """Write a checkpoint of the current step, and only then delete the oldest ones."""
        job, root = self._job, self._job.folder / CHECKPOINTS
        self.saver.wait()
        if job.saved_step == job.step:
            return
        model, run = self._model, self._record()
        counts, state = trainer_state.contents(job.backend.adapter, job.backend.optimizer_states())
        if job.lora:  # a resume loads the frozen weights from `--model` again
            state = {**state, "unaveraged": []}
        record, average = job.bema.listener.contents() if job.bema else (None, {})

        # Under `async_save` this runs in a thread, on copies of the state, while training goes on.
        def write(state: Groups, average: Groups) -> None:
            with atomic.staged(steps.folder_for(root, run.step)) as staging:
                if record:
                    saved_state.write(staging / AVERAGE_STATE, record, average)
                trainer_state.write(staging, model, run, counts, state)
            with ranks.raise_on_all_ranks(CheckpointError, f"Listing {root}"):
                if ranks.rank() == 0:
                    claim.tidy(root, keep=job.config.keep_checkpoints)

        self.saver.save(write, state, average, blocking=blocking or not job.config.async_save)
        job.saved_step = job.step

    @cached_property
    def _model(self) -> ModelDescription:
        return _describe_model(self._job.backend.adapter, self._job.model_format)

    def _record(self) -> RunRecord:
        job = self._job
        return RunRecord(
            step=job.step,
            examples=job.examples,
            data=job.data.fingerprint,
            settings={name: getattr(job.config, name) for name in FIXED_ON_RESUME},
            batching=job.backend.batching.as_settings(),
            optimization=job.config.backend.optimization(),
            bema=job.bema.averages.as_json() if job.bema else None,
            counters=copy.deepcopy(job.backend.counters()),  # training goes on during a save
            held_out_rows=job.data.held_out_rows,
            max_length=job.config.data.max_length,
            resume_from=job.resume_from_history,
            relative=job.config.relative,
            lora=job.lora,
        )


def _describe_model(adapter: Adapter, model_format: ModelFormat) -> ModelDescription:
    """What an export needs besides the weights. A collective. Only rank 0 gets the files."""
    trained = assembly.global_specs(live.trained_shards(adapter))
    others = assembly.global_specs(live.unaveraged_shards(adapter))
    files = {}
    with ranks.raise_on_all_ranks(CheckpointError, "Writing the model's config and tokenizer"):
        if ranks.rank() == 0:
            with tempfile.TemporaryDirectory() as folder:
                model_format.write_extras(Path(folder), main_dtype(trained.values()))
                written = filter(Path.is_file, Path(folder).rglob("*"))
                files = {path.relative_to(folder): path.read_bytes() for path in written}
    dtypes = {key: DTYPE_CODES[spec.dtype] for key, spec in trained.items()}
    return ModelDescription(dtypes, model_format.renames(trained | others), files)


class Resume:
    """The run's newest good checkpoint or, if it has none yet, the one that `resume_from` names."""

    def __init__(self, folder: Path, own: list[Path], resume_from: str | None) -> None:
        """`own` are the checkpoints in `folder`, newest first."""
        self.own = bool(own)
        """Whether the run has a checkpoint of its own."""
        self.saved: TrainerCheckpoint | None = None
        """None for a run that starts at step 0."""
        self._folder, self._candidates, self._resume_from = folder, list(own), resume_from
        self._damaged: dict[Path, str] = {}
        if own:
            self._open_newest()
        elif resume_from is not None:
            with ranks.raise_on_all_ranks(CheckpointError, "Reading the checkpoint"):
                self.saved = TrainerCheckpoint.open(steps.find_checkpoint(Path(resume_from)))

    def step_back(self, damage: DamagedCheckpointError) -> None:
        """Fall back to the previous checkpoint, since loading this one raised `damage`."""
        if not self.own:
            raise damage
        self._skip_damaged(damage)
        self._open_newest()

    def resume_from_history(self) -> list[str]:
        """Every `--resume_from` that the run has been launched with, the present one included.

        A requeued job repeats its first command, so an earlier value is accepted although the run
        now resumes from its own checkpoint. A new value would be ignored, so it is refused.
        """
        with ranks.raise_on_all_ranks(InputError, "Reading --resume_from"):
            history, asked = self._saved_history(), self._resume_from
            if asked is None or {*history} & _spellings(asked):
                return history
            if self.own and self.saved:
                same = (self.saved.path, self._folder, self._folder / CHECKPOINTS)
                if Path(asked).resolve() not in map(Path.resolve, same):
                    refusal = (
                        f"--resume_from is {asked}, but the run in {self._folder} would go on from "
                        f"its own {self.saved.path}. Leave --resume_from out for that, or choose "
                        f"another --output_dir for a new run."
                    )
                    raise InputError(" ".join([*self._damaged.values(), refusal]))
            return [*history, *sorted(_spellings(asked))]

    def max_length(self) -> int | None:
        """The `data.max_length` of the checkpoint's run."""
        assert self.saved
        if self.saved.run.max_length != 0:
            return self.saved.run.max_length
        # Earlier releases kept the value only in the run's config.
        with suppress(InputError, KeyError, TypeError, ValueError):
            stored = config_file.read_config(self.saved.path.parent.parent / CONFIG, "YAML")
            return int(stored["data"]["max_length"] or EARLIER_MAX_LENGTH)
        return EARLIER_MAX_LENGTH

    def set_damaged_aside(self) -> list[str]:
        """Call this only once a good checkpoint is loaded. Returns notes on the resume."""
        notes = []
        with ranks.raise_on_all_ranks(CheckpointError, "Setting a damaged checkpoint aside"):
            if ranks.rank() == 0:
                notes = [
                    f"Warning: {why} That checkpoint is set aside in {claim.set_aside(path)}."
                    for path, why in self._damaged.items()
                ]
        if self.saved:
            notes.append(f"Resuming after step {self.saved.run.step}, from {self.saved.path}.")
        if self.own and self._resume_from is not None:
            notes.append(
                f"That is the run's own newest checkpoint, which takes the place of --resume_from "
                f"{self._resume_from}."
            )
        return notes

    def _open_newest(self) -> None:
        while True:
            try:
                with ranks.raise_on_all_ranks(CheckpointError, "Reading the checkpoint"):
                    self.saved = _open_own(self._candidates[0])
                return
            except DamagedCheckpointError as damage:
                self._skip_damaged(damage)

    def _skip_damaged(self, damage: DamagedCheckpointError) -> None:
        self._damaged[self._candidates.pop(0)] = str(damage)
        if not self._candidates:
            advice = (
                "The run has no good checkpoint to go on from, and nothing was changed. To start "
                "again, choose another --output_dir."
            )
            raise DamagedCheckpointError(" ".join([*self._damaged.values(), advice]))

    def _saved_history(self) -> list[str]:
        if not (self.own and self.saved):
            return []
        if self.saved.run.resume_from is not None:
            return self.saved.run.resume_from
        with suppress(InputError, AttributeError):  # a broken config must not stop a resume
            # The first release kept the value only in the run's config.
            if value := config_file.read_config(self._folder / CONFIG, "YAML").get("resume_from"):
                return sorted(_spellings(value))
        return []


def _open_own(path: Path) -> TrainerCheckpoint:
    """Refuses a misnamed folder, which could be taken for the newest at every launch."""
    saved = TrainerCheckpoint.open(path)
    if steps.step_of(path) != saved.run.step:
        raise DamagedCheckpointError(f"{path} is misnamed: it holds step {saved.run.step}.")
    return saved


def _spellings(path: str) -> set[str]:
    """`path` as typed, which stays the same when a mount moves, and as an absolute path."""
    return {str(Path(path)), str(Path(path).resolve())}


def check_resumable(
    saved: TrainerCheckpoint, config: ResolvedConfig, data: Data, *, own: bool
) -> None:
    """Raise if `config` describes another run than the checkpoint's.

    `own` is False for `--resume_from`, under which only the engine, the kind of optimizer and the
    averages must stay the same.
    """
    record = saved.run
    changes = [
        f"{name} was {value} and is now {getattr(config, name)}"
        for name, value in record.settings.items()
        if value != getattr(config, name) and (own or name == "engine")
    ]
    default = {"optimizer.type": "adamw"}  # a checkpoint may leave the default out
    before, now = default | record.optimization, default | config.backend.optimization()
    changes += [
        f"{name} was {before.get(name)} and is now {now.get(name)}"
        for name in before | now
        if before.get(name) != now.get(name) and (own or name == "optimizer.type")
    ]
    if own and record.bema and not config.bema.enabled:
        changes.append("it had --bema, whose average would be lost")
    if record.bema and (averages := config.bema.averages()):
        changes += [f"bema.{c}" for c in averages.changes_since(AverageSet.from_json(record.bema))]
    if changes:
        raise InputError(
            f"{saved.path} belongs to a run with other settings: {'; '.join(changes)}. Use those "
            f"settings to go on with it, or another --output_dir for a new run."
        )
    if own and data.fingerprint != record.data:
        raise InputError(
            f"{saved.path} belongs to a run on other examples: {data.change_since(record.data)}. "
            f"{how_to_change_data(saved)}"
        )
    if record.step > config.steps:
        raise InputError(f"{saved.path} is past the end of this run of {config.steps} steps.")


def how_to_change_data(saved: TrainerCheckpoint) -> str:
    return (
        f"To go on with other training examples, give --resume_from {saved.path} and another "
        "--output_dir."
    )


def restore_average(bema: BEMA, saved: TrainerCheckpoint) -> list[str]:
    """Load the averages' state. Returns notes on the averages that start or end here."""
    if saved.run.bema is None:
        step = max(saved.run.step, bema.config.update_after)
        return [f"The checkpoint has no BEMA state, so the average starts at step {step}."]
    with ranks.raise_on_all_ranks(CheckpointError, "Reading the checkpoint"):
        folder = saved.average_folder()
        _, progress = saved_state.settings(Store(folder, saved_state.KIND).meta)
    bema.load(folder)
    before, now = progress.origins.keys(), {method.key for method in bema.averages.methods}
    if before - now:
        return [f"The checkpoint's power average is dropped: method {bema.config.method} has none."]
    if before and now - before:
        added = ", ".join(sorted(now - before))
        return [f"These averages are new, and start at step {saved.run.step}: {added}."]
    return []
