"""Turning a scheduler's warning signal into a request to save and stop.

A signal may reach only some ranks, so its handler just sets a flag. Each training step, evaluation
batch and heartbeat of the data loader all-reduces that flag, and then all ranks stop together.
"""

import signal
from contextlib import ExitStack
from typing import Self

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Interrupted(Exception):
    """The run must stop early. Raised on all ranks."""


class StopSignals(ExitStack):
    """Sets `received` on a signal inside a `with` block."""

    received = False

    def __enter__(self) -> Self:
        for number in SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # as `nohup` asks
            previous = signal.signal(number, self._handle)
            self.callback(signal.signal, number, previous)
        return self

    def _handle(self, *details: object) -> None:
        self.received = True
