"""Weights & Biases: one W&B run for each attempt, all in one group.

A W&B run cannot go back a step, and an offline one cannot be resumed at all. So each attempt
starts a new run and first replays the earlier steps: the newest run has the whole clean curve.
Each run also has its attempt's code, so W&B's code comparer can show what changed between them.

A background thread makes every call to W&B, since a start can hang and a replay can take minutes.
On the main thread, that would leave the other ranks waiting in a collective.
"""

import atexit
import contextlib
import glob
import itertools
import logging
import os
import shutil
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.sinks import MetricsConfig, Sink, values_of
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.manifest import MANIFEST

# In seconds. Without limits, a lost network would hold the job's nodes at its end.
_INIT_TIMEOUT = 30
_FINISH_TIMEOUT = 300
_LONGEST_RETRY_PAUSE = 300
_START_WAIT = 5  # Lets W&B print its link before the first step.

_ATTEMPT_FIELDS = ("number", "resume_step", "snapshot", "commit", "command", "layout")

logger = logging.getLogger(__name__)


class _Run(NamedTuple):
    """A W&B run for the thread to start, fill and finish."""

    arguments: dict[str, Any]
    earlier_rows: Iterable[Mapping[str, Any]]
    queue: SimpleQueue[tuple[int, Mapping[str, float]] | None]
    """The new steps and their values. None ends the run."""


class WandbSink(Sink):
    """This sink needs no flush: after a kill, the next attempt replays `metrics.jsonl`."""

    exit_code = 0

    def __init__(
        self,
        folder: Path,
        config: MetricsConfig,
        attempt: Attempt,
        run_config: Mapping[str, Any] | None,
        snapshot: Snapshot | None,
        earlier_rows: Iterable[Mapping[str, Any]],
    ) -> None:
        self._arguments_for = partial(_init_arguments, folder, config, run_config=run_config)
        self._snapshot, self._save_code = snapshot, config.wandb_save_code
        self._runs: deque[_Run] = deque()
        self._add_run(attempt, earlier_rows)
        self._tried_once = threading.Event()
        self._started_or_failed = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._close_at_exit()
        self._thread.start()
        self._tried_once.wait(_START_WAIT)

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self._queue.put((step, values))

    def restart(self, attempt: Attempt, earlier_rows: Iterable[Mapping[str, Any]]) -> None:
        """Continue in a new W&B run, without waiting for the current one to end."""
        previous = self._queue
        self._add_run(attempt, earlier_rows)
        previous.put(None)

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)
        # Allow for two calls of `init`: the one in progress may time out, and one more follows.
        if self._started_or_failed.wait(2 * _init_timeout() + 30):
            self._thread.join()
        else:
            logger.warning("W&B is still starting, and is left without this attempt's metrics.")
        atexit.unregister(self.close)

    def _close_at_exit(self) -> None:
        """Called after each `init`, so that at exit `close` runs before W&B stops its service."""
        atexit.unregister(self.close)
        atexit.register(self.close)

    def _add_run(self, attempt: Attempt, earlier_rows: Iterable[Mapping[str, Any]]) -> None:
        run = _Run(self._arguments_for(attempt), earlier_rows, SimpleQueue())
        self._queue = run.queue
        self._runs.append(run)

    def _work(self) -> None:
        try:
            while self._runs:
                arguments, earlier_rows, queue = self._runs.popleft()
                run = self._start(arguments)
                self._started_or_failed.set()
                try:
                    self._upload_code(run)
                    history = _History(run)
                    # A failed job should exit soon. The next attempt replays everything anyway.
                    for row in itertools.takewhile(lambda _: not self.exit_code, earlier_rows):
                        history.log(row["step"], values_of(row))
                    for step, values in iter(queue.get, None):
                        history.log(step, values)
                    history.log_waiting()
                finally:
                    run.finish(exit_code=self.exit_code)
        except Exception as error:
            logger.warning("W&B failed, and lacks metrics that metrics.jsonl has: %r", error)
        finally:
            self._started_or_failed.set()

    def _start(self, arguments: dict[str, Any]) -> Any:
        """Retry `init` until the sink closes, and then go offline. Points wait in the queue."""
        for number in itertools.count():
            try:
                return _init(arguments)
            except Exception as error:
                if not number:
                    logger.warning("W&B did not start. Training goes on, and retries: %r", error)
            finally:
                if not self._closing.is_set():
                    self._close_at_exit()
                self._tried_once.set()
            if self._closing.is_set():
                break
            self._closing.wait(min(2**number, _LONGEST_RETRY_PAUSE))
        run = _init(arguments | {"mode": "offline"})
        logger.warning("W&B never started. Upload the run: wandb sync %s", Path(run.dir).parent)
        return run

    def _upload_code(self, run: Any) -> None:
        try:
            if self._snapshot and is_code_wanted(self._save_code):
                _log_code(run, self._snapshot)
        except Exception as error:
            logger.warning("The upload of the code to W&B failed: %r", error)


class _History:
    """Logs to one W&B run. W&B drops an earlier step, so a tag that comes late gets an x-axis."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._step = 0
        self._waiting: dict[str, deque[tuple[int, float]]] = {}
        """The points of each late tag that are not logged yet. A W&B row takes one for each tag."""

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


def _init_timeout() -> float:
    return float(os.environ.get("WANDB_INIT_TIMEOUT", _INIT_TIMEOUT))


def _init_arguments(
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
        # Settings check the project's name, so a bad one fails here and is not retried for ever.
        "settings": wandb.Settings(project=project, init_timeout=_init_timeout(), **settings),
    }


def _init(arguments: Mapping[str, Any]) -> Any:
    import wandb

    # Always a new id: the run in $WANDB_RUN_ID may already be past our step.
    return wandb.init(id=uuid.uuid4().hex[:12], **arguments)


def is_code_wanted(save_code: bool | None) -> bool:
    """Our own `save_code` decides. If it is None, W&B's setting or the script's own run does."""
    import wandb

    settings = [wandb.setup().settings, *([wandb.run.settings] if wandb.run else [])]
    if any(each.disable_code for each in settings):
        return False
    return any(each.save_code for each in settings) if save_code is None else save_code


def _log_code(run: Any, snapshot: Snapshot) -> None:
    """Upload exactly the snapshot's files, its diffs and its manifest."""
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
