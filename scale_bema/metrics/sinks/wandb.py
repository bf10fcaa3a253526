"""Weights & Biases: one W&B run for each attempt, all in one group.

A W&B run cannot go back a step, and an offline one cannot be resumed at all. So each attempt
starts a new run and first replays the earlier steps: the newest run has the whole clean curve.
It also gives each attempt its own code, and runs are what W&B's code comparer compares.

A thread makes every call to W&B. A start can hang and a replay can take minutes, for which the
other ranks would wait in a collective.
"""

import atexit
import itertools
import logging
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from scale_bema.metrics.attempts import Attempt
from scale_bema.metrics.config import MetricsConfig
from scale_bema.metrics.sinks import Sink, wandb_run
from scale_bema.metrics.sinks.jsonl import values_of
from scale_bema.provenance import Snapshot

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
        self._arguments_for = partial(
            wandb_run.init_arguments, folder, config, run_config=run_config
        )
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
        if self._settled.wait(2 * wandb_run.init_timeout() + 30):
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
                return wandb_run.start(arguments)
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
        run = wandb_run.start(arguments | {"mode": "offline"})
        logger.warning("W&B never started. Upload the run: wandb sync %s", Path(run.dir).parent)
        return run

    def _upload_code(self, run: Any) -> None:
        try:
            if self._snapshot and wandb_run.is_code_wanted(self._save_code):
                wandb_run.upload_code(run, self._snapshot)
        except Exception as error:
            logger.warning("The upload of the code to W&B failed: %r", error)

    def _log(self, run: Any, earlier: Iterable[Mapping[str, Any]], queue: _Queue) -> None:
        history = wandb_run.History(run)
        # A failed job should exit soon. The next attempt replays everything anyway.
        for row in itertools.takewhile(lambda _: not self.exit_code, earlier):
            history.log(row["step"], values_of(row))
        for step, values in iter(queue.get, None):
            history.log(step, values)
        history.log_waiting()
