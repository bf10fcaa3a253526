"""Hands each step's metrics to the sinks, once, on global rank 0."""

import contextlib
import itertools
import logging
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.metrics import attempts
from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.config import MetricsConfig
from scale_bema.metrics.sinks import Sink, jsonl
from scale_bema.metrics.sinks.console import ConsoleSink
from scale_bema.metrics.sinks.wandb import WandbSink
from scale_bema.provenance import Snapshot
from scale_bema.provenance.launch import global_rank

logger = logging.getLogger(__name__)


class MetricLogger:
    """Records a launch of the run in `folder` as an attempt, and writes its metrics.

    Steps up to `resume_step` are kept, and later ones are removed from every sink.
    Make one on every rank: it makes no collective call and does nothing off global rank 0.
    A sink that fails is reported through `logging`, and training goes on.
    """

    def __init__(
        self,
        folder: Path,
        config: MetricsConfig | None = None,
        *,
        resume_step: int = 0,
        snapshot: Snapshot | None = None,
        run_config: Mapping[str, Any] | None = None,
        echo: Callable[[str], None] = print,
    ) -> None:
        self._folder = Path(folder).absolute()
        self._sinks: dict[str, Sink] = {}
        self._warned: set[str] = set()
        self._step = _as_step(resume_step)  # The highest so far.
        self._tags: dict[int, frozenset[str]] = {}  # Those that each step already has.
        self._tag_sets: dict[frozenset[str], frozenset[str]] = {}  # Most steps share one.
        if global_rank() != 0:
            return
        config = config or MetricsConfig()
        attempt = self._begin_attempt(snapshot, echo)
        # A start from scratch also drops what an earlier one logged before its first step.
        first_abandoned = self._step + 1 if self._step else 0
        with self._warn_on_error(file_names.METRICS):
            self._open_jsonl(attempt, first_abandoned)
        with self._warn_on_error("TensorBoard"):
            self._open_tensorboard(attempt, first_abandoned, config.tensorboard)
        if config.wandb_project:
            with self._warn_on_error("W&B"):
                rows = self._earlier_rows()
                sink = WandbSink(self._folder, config, attempt, run_config, snapshot, rows)
                self._sinks["W&B"] = sink
        if config.console_every:
            self._sinks["The console"] = ConsoleSink(config.console_every, echo)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """A call for this or an earlier step adds its new tags. Those already logged are kept."""
        step = _as_step(step)
        if not self._sinks:
            return
        logged = self._tags.get(step, frozenset())
        if step < self._step and not logged.isdisjoint(values):
            problem = f"A tag of step {step} came again, after step {self._step}."
            self._warn_dropped("order", problem)
        self._step = max(self._step, step)
        new = self._as_floats({tag: v for tag, v in values.items() if tag not in logged})
        if not new:
            return
        self._remember(step, logged.union(new))
        now = time.time()
        self._for_each_sink(lambda sink: sink.write(step, new, now))

    def flush(self) -> None:
        """Put all that was logged on disk. Call it before saving a checkpoint."""
        self._for_each_sink(lambda sink: sink.flush())

    def close(self) -> None:
        try:
            self._for_each_sink(lambda sink: sink.close())
        finally:
            self._sinks = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and isinstance(wandb := self._sinks.get("W&B"), WandbSink):
            wandb.exit_code = 1
        self.close()

    def _remember(self, step: int, tags: frozenset[str]) -> None:
        self._tags[step] = self._tag_sets.setdefault(tags, tags)

    def _for_each_sink(self, call: Callable[[Sink], None]) -> None:
        for name, sink in self._sinks.items():
            with self._warn_on_error(name):
                call(sink)

    def _begin_attempt(self, snapshot: Snapshot | None, echo: Callable[[str], None]) -> Attempt:
        earlier: list[Attempt] = []
        with self._warn_on_error(file_names.ATTEMPTS):
            earlier = attempts.recorded_attempts(self._folder)
        previous = earlier[-1] if earlier else None
        attempt = attempts.next_attempt(self._folder, previous, self._step, snapshot)
        with self._warn_on_error(file_names.ATTEMPTS):
            attempts.record_attempt(self._folder, attempt)
        with_code = [other for other in earlier if other.snapshot]
        if snapshot and with_code:
            with self._warn_on_error("The notice of changed code"):
                for line in attempts.change_notice(self._folder, with_code[-1], snapshot):
                    echo(line)
        return attempt

    def _open_jsonl(self, attempt: Attempt, first_abandoned: int) -> None:
        jsonl.truncate_rows(self._folder, first_abandoned, attempt.number)
        for row in jsonl.read_rows(self._folder / file_names.METRICS):
            self._remember(row["step"], frozenset(jsonl.values_of(row)))
        last_step = max(self._tags, default=None)
        self._sinks[file_names.METRICS] = jsonl.JsonlSink(self._folder, attempt.number, last_step)
        gap = range((last_step or 0) + 1, self._step + 1)
        if jsonl.were_abandoned(self._folder, gap):
            logger.warning(
                f"The metrics lack steps {gap[0]} to {gap[-1]}: an earlier launch went back to "
                f"before this checkpoint, and moved them to {self._folder / file_names.ABANDONED}."
            )

    def _earlier_rows(self) -> Iterator[dict[str, Any]]:
        """The rows that the resume kept, read lazily."""
        rows = itertools.islice(jsonl.read_rows(self._folder / file_names.METRICS), len(self._tags))
        # Reading one opens the file, so it does not matter that `close` may replace it.
        return itertools.chain(list(itertools.islice(rows, 1)), rows)

    def _open_tensorboard(self, attempt: Attempt, first_abandoned: int, enabled: bool) -> None:
        # Imported here, since protobuf and numpy would slow down every command that starts.
        from scale_bema.metrics.sinks.tensorboard import TensorBoardSink, truncate_events

        # Earlier attempts may have written events even if this one does not.
        latest = truncate_events(self._folder, first_abandoned)
        if enabled:
            sink = TensorBoardSink(self._folder, attempt.number, first_abandoned, after=latest)
            self._sinks["TensorBoard"] = sink

    def _as_floats(self, values: Mapping[str, float]) -> dict[str, float]:
        floats = {}
        for tag, value in values.items():
            if not isinstance(tag, str) or tag in jsonl.RESERVED:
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


def _as_step(step: int) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(step)) >= 0:
            return number
    raise InputError(f"A step is a whole number from 0 up, not {step!r}.")
