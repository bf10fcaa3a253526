"""Turning a scheduler's warning signal into a request to save and stop."""

import signal
from contextlib import ExitStack
from typing import Self

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopSignals(ExitStack):
    """Sets `received` on a signal inside a `with` block. The training loop all-reduces it."""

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
