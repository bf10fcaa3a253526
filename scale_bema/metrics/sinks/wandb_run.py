"""The calls to W&B's client: starting a run, giving it its code, and logging to it."""

import contextlib
import glob
import os
import shutil
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.config import MetricsConfig
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.manifest import MANIFEST

# In seconds. Without limits, a lost network would hold the job's nodes at its end.
_INIT_TIMEOUT = 30
_FINISH_TIMEOUT = 300
_ATTEMPT_FIELDS = ("number", "resume_step", "snapshot", "commit", "command", "layout")


def init_timeout() -> float:
    return float(os.environ.get("WANDB_INIT_TIMEOUT", _INIT_TIMEOUT))


def init_arguments(
    folder: Path, config: MetricsConfig, attempt: Attempt, run_config: Mapping[str, Any] | None
) -> dict[str, Any]:
    try:
        import wandb
    except ImportError:
        raise ImportError("wandb is missing: pip install 'scale-bema[wandb]'") from None

    name = config.wandb_name or os.environ.get("WANDB_NAME") or folder.resolve().name
    team, _, project = (config.wandb_project or "").rpartition("/")
    about = {key: getattr(attempt, key) for key in _ATTEMPT_FIELDS}
    # W&B's own copies of the command line, the script and the diff are not redacted.
    settings: dict[str, Any] = {"x_disable_meta": True, "disable_git": True, "save_code": False}
    if "finish_timeout" in wandb.Settings.model_fields:  # Not in older releases.
        settings["finish_timeout"] = float(os.environ.get("WANDB_FINISH_TIMEOUT", _FINISH_TIMEOUT))
    return {
        "entity": team or config.wandb_entity,
        "mode": config.wandb_mode,
        "dir": folder,
        "name": name if attempt.number == 1 else f"{name} (attempt {attempt.number})",
        "group": f"{name[:100]}-{attempt.run_id}",
        "config": {**redact(run_config or {}), "attempt": about},
        "reinit": "create_new",
        # With the project, so that a name which W&B never takes fails here and is not retried.
        "settings": wandb.Settings(project=project, init_timeout=init_timeout(), **settings),
    }


def start(arguments: Mapping[str, Any]) -> Any:
    import wandb

    # Never the id in $WANDB_RUN_ID, whose run may be past our step.
    return wandb.init(id=uuid.uuid4().hex[:12], **arguments)


def is_code_wanted(save_code: bool | None) -> bool:
    """`save_code` is our own setting. Without it, W&B's counts, or that of the script's own run."""
    import wandb

    settings = [wandb.setup().settings, *([wandb.run.settings] if wandb.run else [])]
    if any(each.disable_code for each in settings):
        return False
    return any(each.save_code for each in settings) if save_code is None else save_code


def upload_code(run: Any, snapshot: Snapshot) -> None:
    """Exactly the snapshot's files, its diffs and its manifest."""
    names = {*snapshot.record.files, *snapshot.record.diffs, MANIFEST}
    files = Path(run.dir)
    with _staging_in(files.parent) if run.offline else contextlib.nullcontext():
        artifact = run.log_code(
            root=str(snapshot.path),
            name=f"source-{snapshot.record.digest[:12]}",
            include_fn=lambda path, root: Path(path).relative_to(root).as_posix() in names,
            exclude_fn=lambda path, root: False,
        )
    # An artifact's files are recorded by absolute path, so `wandb sync` loses them in a folder
    # that was moved. A run's own files are found relative to it.
    if run.offline:
        for name in artifact.manifest.entries:
            (files / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(snapshot.path / name, files / "code" / name)
            run.save(files / "code" / glob.escape(name), base_path=files, policy="end")


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """Only this variable says where W&B stages an artifact. By default it is the home folder."""
    before = os.environ.get("WANDB_DATA_DIR")
    os.environ["WANDB_DATA_DIR"] = str(folder)
    try:
        yield
    finally:
        del os.environ["WANDB_DATA_DIR"]
        if before is not None:
            os.environ["WANDB_DATA_DIR"] = before


class History:
    """A run's rows. W&B drops a step that goes back, so a late tag gets its own x-axis."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._step = 0
        self._waiting: dict[str, deque[tuple[int, float]]] = {}
        """The points of each late tag that are not logged yet. A row has room for one."""

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step > self._step:
            self._end_row()
            self._step = step
        for tag, value in values.items():
            if step < self._step and tag not in self._waiting:
                self._run.define_metric(tag, step_metric=f"{tag}_step")
                self._waiting[tag] = deque()
            if tag in self._waiting:
                self._waiting[tag].append((step, value))
        if on_time := {tag: value for tag, value in values.items() if tag not in self._waiting}:
            self._run.log(on_time, step=step)

    def log_waiting(self) -> None:
        while any(self._waiting.values()):
            self._end_row()
            self._step += 1

    def _end_row(self) -> None:
        for tag, points in self._waiting.items():
            if points:
                step, value = points.popleft()
                self._run.log({tag: value, f"{tag}_step": step}, step=self._step)
