"""Hands each step's metrics to the sinks, once, on global rank 0."""

import contextlib
import itertools
import json
import logging
import math
import operator
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics import attempts, sinks
from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.config import MetricsConfig
from scale_bema.metrics.rollbacks import Curves, Rollback, are_main_curves, frequent_tags
from scale_bema.metrics.sinks import ConsoleSink, Sink
from scale_bema.metrics.wandb import WandbSink
from scale_bema.parallel.lock import Lock
from scale_bema.provenance import Snapshot
from scale_bema.provenance.manifest import global_rank

# JOINED metrics.inbox:
# `incoming/`: points that another process hands to the job that holds the run's folder.
#
# That job amends and replaces its logs, so nobody else may write to them.


def check_new(folder: Path, step: int, values: Mapping[str, float]) -> None:
    """A process that logs the run's own points or main curves is a second job."""
    points, taken, last_step = Counter[str](), set[str](), -1
    for row in sinks.read_rows(folder / file_names.METRICS):
        points.update(sinks.values_of(row).keys())
        last_step = max(last_step, row["step"])
        if row["step"] == step:
            taken.update(row)
    if step > last_step or are_main_curves(values, points):
        taken |= frequent_tags(points)
    if tags := taken.intersection(values):
        raise InputError(
            f"Another job is running in {folder}, and logs {min(tags)} itself. Until that job "
            f"ends, only an evaluation's new points can be added."
        )


def post(folder: Path, step: int, values: Mapping[str, float]) -> None:
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
    with atomic_write(folder / file_names.INCOMING / name) as partial:
        partial.write_text(json.dumps({"step": step, **values}) + "\n")


def collect(folder: Path, up_to: float) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the points up to a step, newest first. Each is deleted once the caller has taken it."""
    for path, step, values in reversed(_waiting(folder)):
        if step <= up_to:
            yield step, values
            path.unlink()


def abandon(folder: Path, first_step: int) -> None:
    """Set aside the scores of checkpoints that the run has gone back behind."""
    for path, step, _ in _waiting(folder):
        if step >= first_step:
            (folder / file_names.ABANDONED).mkdir(exist_ok=True)
            path.rename(folder / file_names.ABANDONED / path.name)


def _waiting(folder: Path) -> list[tuple[Path, int, dict[str, float]]]:
    paths = sorted((folder / file_names.INCOMING).glob("[0-9]*.jsonl"))
    return [(p, row["step"], sinks.values_of(row)) for p in paths for row in sinks.read_rows(p)]


# JOINED metrics.logger:
# Hands each step's metrics to the sinks, once, on global rank 0.

_TENSORBOARD, _WANDB = "TensorBoard", "W&B"
_LATE_CALLS_KEPT = 1000

logger = logging.getLogger(__name__)


class _Call(NamedTuple):
    number: int
    step: int
    values: dict[str, float]


class MetricLogger:
    """Records a launch of the run in `folder` as an attempt, and writes its metrics.

    With `resume_step`, the later steps leave every sink at once, and 0 starts over. Without it,
    all stays until the steps are logged again. What leaves is kept in `abandoned/`.
    Make one on every rank: it makes no collective call and does nothing off global rank 0.
    A sink that fails is reported through `logging`, and training goes on.
    """

    _attempt: Attempt
    _last_row: dict[str, Any]
    """That of the highest step."""

    def __init__(
        self,
        folder: Path,
        config: MetricsConfig | None = None,
        *,
        resume_step: int | None = None,
        snapshot: Snapshot | None = None,
        run_config: Mapping[str, Any] | None = None,
        echo: Callable[[str], None] = print,
    ) -> None:
        self._folder, self._config = Path(folder).absolute(), config or MetricsConfig()
        self._snapshot, self._run_config, self._echo = snapshot, run_config, echo
        self._sinks: dict[str, Sink] = {}
        self._warned: set[str] = set()
        self._lock: Lock | None = None
        self._is_guest = False  # Another process holds the folder, and takes in what is logged.
        self._needs_tidying = self._wandb_has_old_value = False
        self._late_calls: deque[_Call] = deque(maxlen=_LATE_CALLS_KEPT)
        rollback = None
        if resume_step is not None:
            # A start from scratch also drops what an earlier one logged before its first step.
            rollback = Rollback(_as_step(resume_step) + 1 if resume_step != 0 else 0)
        if global_rank() != 0:
            return
        try:
            with contextlib.suppress(OSError):  # The sinks report a folder that cannot be written.
                self._lock = Lock(self._folder / file_names.LOCK)
        except InputError:
            if rollback:
                raise
            self._is_guest = True
            return
        self._begin_attempt(rollback)
        if self._config.wandb_project:
            with self._warn_on_error(_WANDB):
                about = (self._config, self._attempt, run_config, snapshot)
                self._sinks[_WANDB] = WandbSink(self._folder, *about, self._rows_so_far())
        if self._config.console_every:
            self._sinks["The console"] = ConsoleSink(self._config.console_every, echo)
        if resume_step:
            self._warn_of_gap(range(self._last_row.get("step", 0) + 1, resume_step + 1))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """A step may be an earlier one, and a tag's latest value for a step counts.

        Going over the run's steps again is a rollback: it begins a new attempt from there.
        """
        step = _as_step(step)
        if self._is_guest and (floats := self._as_floats(values)):
            check_new(self._folder, step, floats)
            with self._warn_on_error(file_names.INCOMING):
                post(self._folder, step, floats)
        if not self._sinks or not (floats := self._as_floats(values)):
            return
        self._check_lock()
        if step <= self._last_row.get("step", -1):
            self._late_calls.append(_Call(self._curves.calls, step, floats))
        else:
            self._curves.has_trained = True
        repeats = self._curves.add(step, floats)
        if rollback := self._curves.rollback(floats):
            self._roll_back(rollback)
        else:
            self._write(step, floats, repeats=repeats)

    def flush(self) -> None:
        """Put all that was logged on disk. Call it before saving a checkpoint."""
        if self._sinks:
            self._take_incoming(up_to=self._last_row.get("step", 0))
        self._for_each_sink(lambda sink: sink.flush())

    def close(self) -> None:
        if self._is_guest:  # The other job may have ended since.
            self._is_guest = False
            with contextlib.suppress(InputError, OSError), Lock(self._folder / file_names.LOCK):
                MetricLogger(self._folder, self._config, echo=self._echo).close()
        try:
            if self._sinks:
                self._take_incoming(up_to=math.inf)
                self._close_files()
                if self._needs_tidying:
                    self._tidy(self._attempt.number + 1, None)
                if self._wandb_has_old_value:
                    self._restart_wandb()
                self._for_each_sink(lambda sink: sink.close())
        finally:
            self._sinks = {}
            if self._lock:
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and isinstance(wandb := self._sinks.get(_WANDB), WandbSink):
            wandb.exit_code = 1
        self.close()

    def _write(self, step: int, floats: dict[str, float], *, repeats: bool = False) -> None:
        last_step = self._last_row.get("step", -1)
        if step > last_step:
            self._last_row = {"step": step}
        if step >= last_step:  # A resumed run may evaluate its checkpoint's step again.
            floats = {tag: v for tag, v in floats.items() if self._last_row.get(tag) != v}
            self._last_row |= floats
        if floats:
            self._needs_tidying |= repeats or step < last_step
            self._wandb_has_old_value |= repeats and step < last_step
            now = time.time()
            self._for_each_sink(lambda sink: sink.write(step, floats, now))

    def _check_lock(self) -> None:
        with contextlib.suppress(OSError):
            if self._lock:
                self._lock.check()

    def _take_incoming(self, up_to: float) -> None:
        self._check_lock()
        with self._warn_on_error(file_names.INCOMING):
            for step, values in collect(self._folder, up_to):
                if new := {tag: v for tag, v in values.items() if self._curves.insert(step, tag)}:
                    self._write(step, new)

    def _for_each_sink(self, call: Callable[[Sink], None]) -> None:
        for name, sink in self._sinks.items():
            with self._warn_on_error(name):
                call(sink)

    def _begin_attempt(self, rollback: Rollback | None) -> None:
        earlier: list[Attempt] = []
        with self._warn_on_error(file_names.ATTEMPTS):
            earlier = attempts.recorded_attempts(self._folder)
        previous = earlier[-1] if earlier else None
        number = previous.number + 1 if previous else 1
        latest_event = self._tidy(number, rollback)
        if rollback and rollback.tags is None:
            with self._warn_on_error(file_names.INCOMING):
                abandon(self._folder, rollback.step)
        self._read_curves()
        resume_step = self._last_row.get("step", 0)
        if rollback and rollback.tags is None:
            resume_step = max(rollback.step - 1, 0)
        self._attempt = attempts.next_attempt(self._folder, previous, resume_step, self._snapshot)
        with self._warn_on_error(file_names.ATTEMPTS):
            attempts.record_attempt(self._folder, self._attempt)
        with_code = [other for other in earlier if other.snapshot]
        if self._snapshot and with_code:
            with self._warn_on_error("The notice of changed code"):
                for line in attempts.change_notice(self._folder, with_code[-1], self._snapshot):
                    self._echo(line)
        with self._warn_on_error(file_names.METRICS):
            self._sinks[file_names.METRICS] = sinks.JsonlSink(self._folder, number, self._last_row)
        if self._config.tensorboard:
            with self._warn_on_error(_TENSORBOARD):
                sink = _tensorboard().TensorBoardSink(self._folder, number, rollback, latest_event)
                self._sinks[_TENSORBOARD] = sink

    def _roll_back(self, rollback: Rollback) -> None:
        """It shows only at its second step or later, so the calls since it are made again."""
        calls = [call for call in self._late_calls if call.number >= rollback.since]
        self._late_calls.clear()
        self._close_files()
        self._begin_attempt(rollback)
        self._restart_wandb()
        for _, step, values in calls:
            is_last = values is calls[-1].values  # which no sink has yet
            self.log(
                step, {t: v for t, v in values.items() if is_last or rollback.abandons(t, step)}
            )

    def _tidy(self, next_attempt: int, rollback: Rollback | None) -> float:
        """Leave one value for each tag and step in the files. Gives the last event's time."""
        self._needs_tidying = False
        with self._warn_on_error(file_names.METRICS):
            sinks.tidy_rows(self._folder, next_attempt, rollback)
        # Earlier attempts may have written events even if this one does not.
        with self._warn_on_error(_TENSORBOARD):
            return _tensorboard().tidy_events(self._folder, rollback)
        return 0.0

    def _read_curves(self) -> None:
        self._curves = Curves()
        self._last_row = {}
        with self._warn_on_error(file_names.METRICS):
            for row in sinks.read_rows(self._folder / file_names.METRICS):
                self._curves.add(row["step"], sinks.values_of(row))
                self._last_row = row

    def _close_files(self) -> None:
        for name in self._sinks.keys() & {file_names.METRICS, _TENSORBOARD}:
            with self._warn_on_error(name):
                self._sinks.pop(name).close()

    def _restart_wandb(self) -> None:
        self._wandb_has_old_value = False
        if isinstance(wandb := self._sinks.get(_WANDB), WandbSink):
            with self._warn_on_error(_WANDB):
                wandb.restart(self._attempt, self._rows_so_far())

    def _rows_so_far(self) -> Iterator[dict[str, Any]]:
        """Those of the tidy file, read lazily."""
        path = self._folder / file_names.METRICS
        rows = itertools.islice(sinks.read_rows(path), sum(1 for _ in sinks.read_rows(path)))
        # Reading one opens the file, so it does not matter that tidying may replace it.
        return itertools.chain(list(itertools.islice(rows, 1)), rows)

    def _warn_of_gap(self, gap: range) -> None:
        aside = self._folder / file_names.ABANDONED
        with self._warn_on_error(file_names.ABANDONED):
            if sinks.were_abandoned(self._folder, gap):
                logger.warning(
                    f"The metrics lack steps {gap[0]} to {gap[-1]}: an earlier launch went back to "
                    f"before this checkpoint, and moved them to {aside}."
                )

    def _as_floats(self, values: Mapping[str, float]) -> dict[str, float]:
        floats = {}
        for tag, value in values.items():
            if not isinstance(tag, str) or tag in sinks.RESERVED:
                self._warn_dropped(f"tag {tag}", f"A metric cannot be named {tag!r}.")
            elif value is not None:  # As from `mfu` on unknown hardware.
                try:
                    floats[tag] = float(value)
                except (TypeError, ValueError, RuntimeError, OverflowError):
                    self._warn_dropped(f"tag {tag}", f"The metric {tag!r} is not a single number.")
        return floats

    def _warn_dropped(self, topic: str, problem: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s Such values are left out.", problem)

    @contextlib.contextmanager
    def _warn_on_error(self, name: str) -> Iterator[None]:
        """A sink stays in use after an error, since a full disk or a lost mount often recovers."""
        try:
            yield
        except Exception as error:
            if (topic := f"{name}: {type(error)}") not in self._warned:
                self._warned.add(topic)
                kind = type(error).__name__
                logger.warning("%s failed, and training goes on. %s: %s", name, kind, error)


def _tensorboard() -> ModuleType:
    # Imported here, since protobuf and numpy would slow down every command that starts.
    from scale_bema.metrics import tensorboard

    return tensorboard


def _as_step(step: int) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 2**62:
            return number
    raise InputError(f"A step is a whole number from 0 up, not {step!r}.")
