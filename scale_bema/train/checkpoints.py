"""Saving a run."""

import copy
import tempfile
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Self

from scale_bema.checkpoint import atomic
from scale_bema.checkpoint.saver import Groups, Saver
from scale_bema.checkpoint.tensor_file import DTYPE_CODES
from scale_bema.errors import CheckpointError, ScaleBemaError
from scale_bema.export.model_format import ModelFormat
from scale_bema.export.writer import main_dtype
from scale_bema.file_names import AVERAGE_STATE, CHECKPOINTS
from scale_bema.hook.bema import saved_contents
from scale_bema.parallel import ranks
from scale_bema.run_folder import average_state, retention, steps, trainer_state
from scale_bema.run_folder.trainer_state import ModelDescription, RunRecord
from scale_bema.sharding import assembly, live
from scale_bema.sharding.adapter import Adapter
from scale_bema.train.job import Job
from scale_bema.train.resolve import IDENTITY, LATER_IDENTITY


class Checkpointer:
    """Leaving its `with` block waits for the last write. Every rank calls every method."""

    def __init__(self, job: Job) -> None:
        self._job, self.saver = job, Saver()
        if job.config.async_save:  # now, so that a network that gloo cannot use shows at the start
            self.saver.connect(timedelta(minutes=job.config.distributed_timeout_minutes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # A failed write has been logged, and must not hide the error that ends the run.
        with suppress(*([ScaleBemaError] if kind else [])):
            self.saver.close()

    def save(self, *, blocking: bool) -> None:
        """Write the job's present step, and only then delete the checkpoints that are too old."""
        job, root = self._job, self._job.folder / CHECKPOINTS
        self.saver.wait()
        if job.saved_step == job.step:
            return
        model, run = self._model, self._record()
        counts, state = trainer_state.contents(job.backend.adapter, job.backend.optimizer_states())
        if job.lora:
            state = {**state, "unaveraged": []}
        record, average = saved_contents(job.bema) if job.bema else (None, {})

        def write(state: Groups, average: Groups) -> None:
            with atomic.staged(steps.folder_for(root, run.step)) as staging:
                if record:
                    average_state.write(staging / AVERAGE_STATE, record, average)
                trainer_state.write(staging, model, run, counts, state)
            with ranks.raise_on_all_ranks(CheckpointError, f"Listing {root}"):
                if ranks.rank() == 0:
                    retention.tidy(root, keep=job.config.keep_checkpoints)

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
            settings={name: getattr(job.config, name) for name in (*IDENTITY, *LATER_IDENTITY)},
            batching=job.backend.batching.as_settings(),
            optimization=job.config.backend.optimization(),
            bema=job.bema.averages.as_json() if job.bema else None,
            counters=copy.deepcopy(job.backend.counters()),  # a scheduler goes on changing its own
            held_out_rows=job.data.held_out_rows,
            max_length=job.config.data.max_length,
            resume_from=job.resumed_from,
            relative=job.config.relative,
            lora=job.lora,
        )


def _describe_model(adapter: Adapter, model_format: ModelFormat) -> ModelDescription:
    """A collective."""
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
