"""Weights & Biases: one W&B run for each attempt, all in one group.

A W&B run cannot go back a step, and an offline one cannot be resumed at all. So each attempt
starts a new run and first logs the steps that stand: the newest run has the whole clean curve.
It also gives each attempt its own code, and runs are what W&B's code comparer compares.
"""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.config import MetricsConfig
from scale_bema.metrics.jsonl import FILE_NAME, read_rows, values_of
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.store import MANIFEST

_ATTEMPT_FIELDS = ("number", "resume_step", "snapshot", "commit", "command", "layout")


class WandbSink:
    exit_code = 0

    def __init__(
        self,
        folder: Path,
        config: MetricsConfig,
        attempt: Attempt,
        run_config: Mapping[str, Any] | None,
    ) -> None:
        try:
            import wandb
        except ImportError:
            raise ImportError("wandb is missing: pip install 'scale-bema[wandb]'") from None

        name = config.wandb_name or folder.resolve().name
        about = {key: getattr(attempt, key) for key in _ATTEMPT_FIELDS}
        self._run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_entity,
            mode=config.wandb_mode,
            dir=folder,
            # Never the id in $WANDB_RUN_ID, whose run may be past our step.
            id=uuid.uuid4().hex[:12],
            name=name if attempt.number == 1 else f"{name} (attempt {attempt.number})",
            group=f"{name[:100]}-{attempt.run_id}",
            config={**redact(run_config or {}), "attempt": about},
            reinit="create_new",
            # W&B's own copies of the command line, the script and the diff keep their secrets.
            settings=wandb.Settings(x_disable_meta=True, disable_git=True, save_code=False),
        )
        for row in read_rows(folder / FILE_NAME):
            if attempt.resume_step and row["step"] <= attempt.resume_step:
                self._run.log(values_of(row), step=row["step"])

    def upload(self, snapshot: Snapshot) -> None:
        """Exactly the snapshot's files, its diffs and its manifest."""
        names = {*snapshot.manifest["files"], *snapshot.manifest["diffs"], MANIFEST}
        self._run.log_code(
            root=str(snapshot.path),
            name=f"source-{snapshot.manifest['digest'][:12]}",
            include_fn=lambda path, root: Path(path).relative_to(root).as_posix() in names,
            exclude_fn=lambda path, root: False,
        )

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self._run.log(dict(values), step=step)

    def flush(self) -> None:
        """What a kill keeps from W&B, the next attempt logs again from `metrics.jsonl`."""

    def close(self) -> None:
        self._run.finish(exit_code=self.exit_code)
