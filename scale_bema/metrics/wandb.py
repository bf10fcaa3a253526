"""Weights & Biases: one W&B run for each attempt, all in one group.

A W&B run cannot go back a step, and an offline one cannot be resumed at all. So each attempt
starts a new run and first replays the earlier steps: the newest run has the whole clean curve.
It also gives each attempt its own code, and runs are what W&B's code comparer compares.

A thread makes every call to W&B. A start can hang and a replay can take minutes, for which the
other ranks would wait in a collective.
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
from scale_bema.metrics.config import MetricsConfig
from scale_bema.metrics.sinks import Sink, values_of
from scale_bema.provenance import Snapshot, redact
from scale_bema.provenance.manifest import MANIFEST

# JOINED metrics.sinks.wandb_run:
# The calls to W&B's client: starting a run, giving it its code, and logging to it.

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


# JOINED metrics.sinks.wandb:
# Weights & Biases: one W&B run for each attempt, all in one group.
#
# A W&B run cannot go back a step, and an offline one cannot be resumed at all. So each attempt
# starts a new run and first replays the earlier steps: the newest run has the whole clean curve.
# It also gives each attempt its own code, and runs are what W&B's code comparer compares.
#
# A thread makes every call to W&B. A start can hang and a replay can take minutes, for which the
# other ranks would wait in a collective.

# In seconds. The short wait at the start lets W&B print its link before the first step.
_START_WAIT = 5
_LONGEST_PAUSE = 300

logger = logging.getLogger(__name__)


_Queue = SimpleQueue[tuple[int, Mapping[str, float]] | None]


class _Run(NamedTuple):
    arguments: dict[str, Any]
    earlier: Iterable[Mapping[str, Any]]
    queue: _Queue
    """The new points. None ends the run."""


class WandbSink(Sink):
    """Needs no flush: what a kill loses, the next attempt replays from `metrics.jsonl`."""

    exit_code = 0

    def __init__(
        self,
        folder: Path,
        config: MetricsConfig,
        attempt: Attempt,
        run_config: Mapping[str, Any] | None,
        snapshot: Snapshot | None,
        earlier: Iterable[Mapping[str, Any]],
    ) -> None:
        """`earlier` has the rows of earlier attempts. The thread reads it."""
        self._arguments_for = partial(init_arguments, folder, config, run_config=run_config)
        self._snapshot, self._save_code = snapshot, config.wandb_save_code
        self._runs: deque[_Run] = deque()
        self._add_run(attempt, earlier)
        self._tried, self._settled, self._closing = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._close_at_exit()
        self._thread.start()
        self._tried.wait(_START_WAIT)

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        self._queue.put((step, values))

    def restart(self, attempt: Attempt, earlier: Iterable[Mapping[str, Any]]) -> None:
        """Go on in a new W&B run, without waiting for the present one to end."""
        present = self._queue
        self._add_run(attempt, earlier)
        present.put(None)

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)
        if self._settled.wait(2 * init_timeout() + 30):
            self._thread.join()
        else:
            logger.warning("W&B is still starting, and is left without this attempt's metrics.")
        atexit.unregister(self.close)

    def _close_at_exit(self) -> None:
        """Again after each `init`, to come before the handler with which W&B stops its service."""
        atexit.unregister(self.close)
        atexit.register(self.close)

    def _add_run(self, attempt: Attempt, earlier: Iterable[Mapping[str, Any]]) -> None:
        arguments = self._arguments_for(attempt)
        self._queue: _Queue = SimpleQueue()
        self._runs.append(_Run(arguments, earlier, self._queue))

    def _work(self) -> None:
        try:
            while self._runs:
                arguments, earlier, queue = self._runs.popleft()
                run = self._start(arguments)
                self._settled.set()
                try:
                    self._upload_code(run)
                    self._log(run, earlier, queue)
                finally:
                    run.finish(exit_code=self.exit_code)
        except Exception as error:
            logger.warning("W&B failed, and lacks metrics that metrics.jsonl has: %r", error)
        finally:
            self._settled.set()

    def _start(self, arguments: dict[str, Any]) -> Any:
        """Try for as long as the launch lasts. The points wait in the queue."""
        for number in itertools.count():
            try:
                return start(arguments)
            except Exception as error:
                if not number:
                    logger.warning("W&B did not start. Training goes on, and retries: %r", error)
            finally:
                if not self._closing.is_set():
                    self._close_at_exit()
                self._tried.set()
            if self._closing.is_set():
                break
            self._closing.wait(min(2**number, _LONGEST_PAUSE))
        run = start(arguments | {"mode": "offline"})
        logger.warning("W&B never started. Upload the run: wandb sync %s", Path(run.dir).parent)
        return run

    def _upload_code(self, run: Any) -> None:
        try:
            if self._snapshot and is_code_wanted(self._save_code):
                upload_code(run, self._snapshot)
        except Exception as error:
            logger.warning("The upload of the code to W&B failed: %r", error)

    def _log(self, run: Any, earlier: Iterable[Mapping[str, Any]], queue: _Queue) -> None:
        history = History(run)
        # A failed job should exit soon. The next attempt replays everything anyway.
        for row in itertools.takewhile(lambda _: not self.exit_code, earlier):
            history.log(row["step"], values_of(row))
        for step, values in iter(queue.get, None):
            history.log(step, values)
        history.log_waiting()
