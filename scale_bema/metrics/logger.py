"""`MetricLogger`: hands each step's metrics to the sinks, once, on global rank 0.

A resume or a rollback begins a new *attempt*. The files are tidied, so that they hold one value
for each tag and step, and the sinks are opened afresh.

Only the job that holds the folder's lock writes its logs. Another process, such as an evaluation,
leaves its points in `incoming/`, and that job adds them to the logs at its next flush.
"""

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
from typing import Any, Self

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.metrics import attempts, sinks
from scale_bema.metrics.rollbacks import (
    Rollback,
    RollbackDetector,
    has_all_main_curves,
    main_curves,
)
from scale_bema.metrics.sinks import MetricsConfig, Sink
from scale_bema.metrics.wandb import WandbSink
from scale_bema.parallel.lock import Lock
from scale_bema.provenance import Snapshot
from scale_bema.provenance.manifest import global_rank

# The sinks' names, as warnings give them.
_JSONL, _TENSORBOARD, _WANDB, _CONSOLE = file_names.METRICS, "TensorBoard", "W&B", "The console"
_LATE_CALLS_KEPT = 1000

logger = logging.getLogger(__name__)


class MetricLogger:
    """Records a launch of the run in `folder` as an attempt, and writes its metrics.

    With `resume_step`, all later steps move to `abandoned/` at once, and 0 starts over. Without it,
    old steps stay until they are logged again.

    Make one on every rank: it makes no collective call and does nothing off global rank 0.
    A sink that fails is reported through `logging`, and training goes on.
    """

    _attempt: attempts.Attempt
    _detector: RollbackDetector
    _last_row: dict[str, Any]
    """The row of the highest step so far."""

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
        self._snapshot, self._echo = snapshot, echo
        self._sinks: dict[str, Sink] = {}  # It stays empty on other ranks.
        self._warned: set[str] = set()
        self._lock: Lock | None = None
        self._held_by_another_job = False
        self._needs_tidying = self._wandb_has_old_value = False
        # Calls of `log` for old steps, as (call number, step, values). They may start a rollback.
        self._late_calls: deque[tuple[int, int, dict[str, float]]] = deque(maxlen=_LATE_CALLS_KEPT)
        rollback = None
        if resume_step is not None:
            # A start from scratch also drops what an earlier one logged at step 0.
            rollback = Rollback(_as_step(resume_step) + 1 if resume_step != 0 else 0)
        if global_rank() != 0:
            return
        try:
            with contextlib.suppress(OSError):  # The sinks report a folder that cannot be written.
                self._lock = Lock(self._folder / file_names.LOCK)
        except InputError:
            if rollback:
                raise
            self._held_by_another_job = True
            return

        self._begin_attempt(rollback)
        if self._config.wandb_project:
            with self._warn_on_error(_WANDB):
                launch = (self._config, self._attempt, run_config, snapshot)
                self._sinks[_WANDB] = WandbSink(self._folder, *launch, self._rows_so_far())
        if self._config.console_every:
            self._sinks[_CONSOLE] = sinks.ConsoleSink(self._config.console_every, echo)
        if resume_step:
            self._warn_of_gap(range(self._last_row.get("step", 0) + 1, resume_step + 1))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Log `values` at `step`, which may be an earlier one. The latest value of a tag wins.

        Logging a series of old steps again counts as a rollback, and begins a new attempt.
        """
        step = _as_step(step)
        if self._held_by_another_job and (floats := self._as_floats(values)):
            self._leave_in_incoming(step, floats)
        if not self._sinks or not (floats := self._as_floats(values)):
            return
        self._check_lock()
        if step <= self._last_row.get("step", -1):
            self._late_calls.append((self._detector.calls, step, floats))
        else:
            self._detector.has_trained = True
        replaces = self._detector.add(step, floats)
        if rollback := self._detector.find_rollback(floats):
            self._roll_back(rollback)
        else:
            self._write(step, floats, replaces=replaces)

    def flush(self) -> None:
        """Put all that was logged on disk. Call it before saving a checkpoint."""
        if self._sinks:
            self._take_incoming(up_to=self._last_row.get("step", 0))
        self._for_each_sink(lambda sink: sink.flush())

    def close(self) -> None:
        if self._held_by_another_job:
            # If that job has ended since, nobody else would take our points from incoming/.
            self._held_by_another_job = False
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

    def _write(self, step: int, floats: dict[str, float], *, replaces: bool = False) -> None:
        is_late = step < self._last_row.get("step", -1)
        if not is_late:
            if step != self._last_row.get("step"):
                self._last_row = {"step": step}
            # A resumed run may evaluate its checkpoint's step again, with the same result.
            floats = {tag: v for tag, v in floats.items() if self._last_row.get(tag) != v}
            self._last_row |= floats
        if floats:
            self._needs_tidying |= replaces or is_late
            self._wandb_has_old_value |= replaces and is_late
            now = time.time()
            self._for_each_sink(lambda sink: sink.write(step, floats, now))

    def _as_floats(self, values: Mapping[str, float]) -> dict[str, float]:
        floats = {}
        for tag, value in values.items():
            problem = None
            if not isinstance(tag, str) or tag in sinks.RESERVED:
                problem = f"A metric cannot be named {tag!r}."
            elif value is not None:  # `mfu` gives None on unknown hardware.
                try:
                    floats[tag] = float(value)
                except (TypeError, ValueError, RuntimeError, OverflowError):
                    problem = f"The metric {tag!r} is not a single number."
            if problem:
                self._warn_once(problem, f"{problem} Such values are left out.")
        return floats

    def _check_lock(self) -> None:
        with contextlib.suppress(OSError):
            if self._lock:
                self._lock.check()

    def _begin_attempt(self, rollback: Rollback | None) -> None:
        earlier: list[attempts.Attempt] = []
        with self._warn_on_error(file_names.ATTEMPTS):
            earlier = attempts.recorded_attempts(self._folder)
        previous = earlier[-1] if earlier else None
        number = previous.number + 1 if previous else 1
        last_event_time = self._tidy(number, rollback)

        self._detector, self._last_row = RollbackDetector(), {}
        with self._warn_on_error(_JSONL):
            for row in sinks.read_rows(self._folder / file_names.METRICS):
                self._detector.add(row["step"], sinks.values_of(row))
                self._last_row = row
        resume_step = self._last_row.get("step", 0)
        if rollback and rollback.tags is None:
            resume_step = max(rollback.step - 1, 0)
            self._abandon_incoming(rollback.step)

        self._attempt = attempts.next_attempt(self._folder, previous, resume_step, self._snapshot)
        with self._warn_on_error(file_names.ATTEMPTS):
            attempts.record_attempt(self._folder, self._attempt)
        with self._warn_on_error("The notice of changed code"):
            for line in attempts.change_notice(self._folder, earlier, self._snapshot):
                self._echo(line)

        with self._warn_on_error(_JSONL):
            self._sinks[_JSONL] = sinks.JsonlSink(self._folder, number, self._last_row)
        if self._config.tensorboard:
            with self._warn_on_error(_TENSORBOARD):
                from scale_bema.metrics.tensorboard import TensorBoardSink

                sink = TensorBoardSink(self._folder, number, rollback, last_event_time)
                self._sinks[_TENSORBOARD] = sink

    def _roll_back(self, rollback: Rollback) -> None:
        """Begin a new attempt, and replay the calls that came before the rollback was detected."""
        calls = [(step, values) for n, step, values in self._late_calls if n >= rollback.first_call]
        self._late_calls.clear()
        self._close_files()
        self._begin_attempt(rollback)
        self._restart_wandb()
        for step, values in calls[:-1]:
            self.log(step, {tag: v for tag, v in values.items() if rollback.abandons(tag, step)})
        self.log(*calls[-1])  # No sink has had this call yet.

    def _tidy(self, next_attempt: int, rollback: Rollback | None) -> float:
        """Leave one value for each tag and step in the files. Returns the last event's time."""
        self._needs_tidying = False
        with self._warn_on_error(_JSONL):
            sinks.tidy_rows(self._folder, next_attempt, rollback)
        # Earlier attempts may have written events even if this one does not.
        with self._warn_on_error(_TENSORBOARD):
            # Imported late, since protobuf would slow down the start of every command.
            from scale_bema.metrics.tensorboard import tidy_events

            return tidy_events(self._folder, rollback)
        return 0.0

    def _close_files(self) -> None:
        for name in self._sinks.keys() & {_JSONL, _TENSORBOARD}:
            with self._warn_on_error(name):
                self._sinks.pop(name).close()

    def _restart_wandb(self) -> None:
        self._wandb_has_old_value = False
        if isinstance(wandb := self._sinks.get(_WANDB), WandbSink):
            with self._warn_on_error(_WANDB):
                wandb.restart(self._attempt, self._rows_so_far())

    def _rows_so_far(self) -> Iterator[dict[str, Any]]:
        """The rows that metrics.jsonl has now, as a lazy iterator for W&B's thread."""
        path = self._folder / file_names.METRICS
        rows = itertools.islice(sinks.read_rows(path), sum(1 for _ in sinks.read_rows(path)))
        # Reading the first row opens the file, so it does not matter if tidying replaces it later.
        return itertools.chain(list(itertools.islice(rows, 1)), rows)

    def _leave_in_incoming(self, step: int, values: Mapping[str, float]) -> None:
        """Leave the points for the job that holds the lock. Raises if they look like training."""
        lengths, job_tags, last_step = Counter[str](), set[str](), -1
        for row in sinks.read_rows(self._folder / file_names.METRICS):
            lengths.update(sinks.values_of(row).keys())
            last_step = max(last_step, row["step"])
            if row["step"] == step:
                job_tags.update(row)
        if step > last_step or has_all_main_curves(values, lengths):
            job_tags |= main_curves(lengths)
        if tags := job_tags.intersection(values):
            raise InputError(
                f"Another job is running in {self._folder}, and logs {min(tags)} itself. Until "
                f"that job ends, only an evaluation's new points can be added."
            )
        path = self._folder / file_names.INCOMING / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
        with self._warn_on_error(file_names.INCOMING), atomic_write(path) as partial:
            partial.write_text(json.dumps({"step": step, **values}) + "\n")

    def _take_incoming(self, up_to: float) -> None:
        self._check_lock()
        with self._warn_on_error(file_names.INCOMING):
            # An incoming point never replaces a value, so the newest must be taken first to win.
            for path, row in reversed(self._incoming_rows()):
                step, values = row["step"], sinks.values_of(row)
                if step > up_to:
                    continue
                new = {tag: v for tag, v in values.items() if self._detector.add_if_new(step, tag)}
                if new:
                    self._write(step, new)
                path.unlink()

    def _abandon_incoming(self, first_step: int) -> None:
        """Move incoming points from `first_step` on to abandoned/, as their steps were undone."""
        abandoned = self._folder / file_names.ABANDONED
        with self._warn_on_error(file_names.INCOMING):
            for path, row in self._incoming_rows():
                if row["step"] >= first_step:
                    abandoned.mkdir(exist_ok=True)
                    path.rename(abandoned / path.name)

    def _incoming_rows(self) -> list[tuple[Path, dict[str, Any]]]:
        paths = sorted((self._folder / file_names.INCOMING).glob("[0-9]*.jsonl"))
        return [(path, row) for path in paths for row in sinks.read_rows(path)]

    def _for_each_sink(self, call: Callable[[Sink], None]) -> None:
        for name, sink in self._sinks.items():
            with self._warn_on_error(name):
                call(sink)

    @contextlib.contextmanager
    def _warn_on_error(self, name: str) -> Iterator[None]:
        """A sink stays in use after an error, since a full disk or a lost mount often recovers."""
        try:
            yield
        except Exception as error:
            problem = f"{name} failed, and training goes on. {type(error).__name__}"
            self._warn_once(problem, f"{problem}: {error}")

    def _warn_once(self, problem: str, message: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning(message)

    def _warn_of_gap(self, gap: range) -> None:
        abandoned = self._folder / file_names.ABANDONED
        with self._warn_on_error(file_names.ABANDONED):
            rows = (row for path in abandoned.glob("*.jsonl") for row in sinks.read_rows(path))
            if gap and any(row["step"] in gap for row in rows):
                logger.warning(
                    f"The metrics lack steps {gap[0]} to {gap[-1]}: an earlier launch went back to "
                    f"before this checkpoint, and moved them to {abandoned}."
                )


def _as_step(step: int) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 2**62:
            return number
    raise InputError(f"A step is a whole number from 0 up, not {step!r}.")
