"""Weights & Biases: one W&B run for each attempt, all in one group.

A W&B run cannot go back a step, and an offline one cannot be resumed at all. So each attempt
starts a new run and first replays the earlier steps: the newest run has the whole clean curve.
It also gives each attempt its own code, and runs are what W&B's code comparer compares.
"""

import logging
import os
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.config import MetricsConfig
from scale_bema.metrics.sinks import Sink
from scale_bema.metrics.sinks.jsonl import read_rows, values_of
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.manifest import MANIFEST

# Seconds for the last uploads. Without a limit, a lost network would hold the job's nodes forever.
_FINISH_TIMEOUT = 300
_ATTEMPT_FIELDS = ("number", "resume_step", "snapshot", "commit", "command", "layout")

logger = logging.getLogger(__name__)


class WandbSink(Sink):
    """Needs no flush: what a kill loses, the next attempt replays from `metrics.jsonl`."""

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

        name = config.wandb_name or os.environ.get("WANDB_NAME") or folder.resolve().name
        about = {key: getattr(attempt, key) for key in _ATTEMPT_FIELDS}
        # W&B's own copies of the command line, the script and the diff are not redacted.
        settings: dict[str, Any] = {"x_disable_meta": True, "disable_git": True, "save_code": False}
        if "finish_timeout" in wandb.Settings.model_fields:  # Not in older releases.
            timeout = os.environ.get("WANDB_FINISH_TIMEOUT", _FINISH_TIMEOUT)
            settings["finish_timeout"] = float(timeout)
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
            settings=wandb.Settings(**settings),
        )
        self._pending: deque[tuple[int, dict[str, float]]] = deque()
        # A long history takes minutes, for which the other ranks would wait in a collective.
        history = (folder / file_names.METRICS, attempt.resume_step)
        self._replay = threading.Thread(target=self._log_history, args=history, daemon=True)
        self._replay.start()

    def upload(self, snapshot: Snapshot) -> None:
        """Exactly the snapshot's files, its diffs and its manifest."""
        names = {*snapshot.record.files, *snapshot.record.diffs, MANIFEST}
        self._run.log_code(
            root=str(snapshot.path),
            name=f"source-{snapshot.record.digest[:12]}",
            include_fn=lambda path, root: Path(path).relative_to(root).as_posix() in names,
            exclude_fn=lambda path, root: False,
        )

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self._pending.append((step, dict(values)))
        if not self._replay.is_alive():
            self._log_pending()

    def close(self) -> None:
        try:
            self._replay.join()
            self._log_pending()
        finally:
            self._run.finish(exit_code=self.exit_code)

    def _log_history(self, path: Path, resume_step: int) -> None:
        try:
            for row in read_rows(path) if resume_step else ():
                # A failed job should exit soon. The next attempt replays everything anyway.
                if row["step"] > resume_step or self.exit_code:
                    break
                self._run.log(values_of(row), step=row["step"])
        except Exception as error:
            logger.warning("W&B lacks some steps of earlier attempts: %r", error)

    def _log_pending(self) -> None:
        while self._pending:
            step, values = self._pending.popleft()
            self._run.log(values, step=step)
