"""The trainer as a program: flags in, exit status out.

It imports torch only after the flags are parsed, so that `--help` and a mistyped flag are quick.
"""

import errno
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TextIO

from scale_bema.errors import ScaleBemaError
from scale_bema.parallel.launcher_exit import on_launcher_exit
from scale_bema.provenance.manifest import global_rank
from scale_bema.train.preemption import StopSignals

QUIET_SECONDS = 20.0


def main(argv: Sequence[str] | None = None) -> None:
    # Handlers are installed before the slow imports, during which a signal may already arrive.
    with (
        StopSignals() as signals,
        redirect_stdout(_PipeSafeStream(sys.stdout)) as output,
        redirect_stderr(_PipeSafeStream(sys.stderr)),
        on_launcher_exit(partial(_stop_without_launcher, signals)),
        _still_working_lines(output),
    ):
        try:
            from scale_bema.train.config import parse_config

            config = parse_config(sys.argv[1:] if argv is None else argv)
            for name, value in config.backend.environment().items():
                os.environ.setdefault(name, value)

            import torch.distributed as dist

            from scale_bema.train.trainer import train

            train(config, signals)
            dist.destroy_process_group()
        except ScaleBemaError as error:
            if global_rank() != 0:
                # Usually every rank has the same error. Rank 0 prints it and the launcher ends
                # the rest. A rank that outlives the wait was the only one to fail, and prints it.
                time.sleep(5)
            print(f"error: {error}", file=sys.stderr)
            _exit(2)
        except Exception as error:
            # torch has no error class for the host's memory.
            if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
                advice = "Lower micro_batch_size, global_batch_size or data.max_length"
                print(f"error: The host is out of memory. {advice}. {error}", file=sys.stderr)
                _exit(2)
            traceback.print_exc()
            _exit(1)


def _stop_without_launcher(signals: StopSignals) -> None:
    print(f"Rank {global_rank()} stops, because its launcher has ended.", file=sys.stderr)
    signals.received = True
    # Before the rendezvous there is nothing to save, and some ranks may never start.
    dist = sys.modules.get("torch.distributed")  # absent, or half imported, early in a launch
    if not (dist and hasattr(dist, "is_initialized") and dist.is_initialized()):
        _exit(1)


class _PipeSafeStream:
    """A stream that survives a broken pipe, so that a rank can still save after its ssh is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.written_at = time.monotonic()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self.written_at = time.monotonic()
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


@contextmanager
def _still_working_lines(output: _PipeSafeStream) -> Iterator[None]:
    """Print a line whenever rank 0 has printed none for a while, so a log never looks hung.

    This covers the work that reports no progress: imports, the ranks' rendezvous, tokenising,
    loading and exporting.
    """
    started, ended = time.monotonic(), threading.Event()

    def watch() -> None:
        while not ended.wait(QUIET_SECONDS / 4):
            now = time.monotonic()
            # Longer than the pause between two progress lines, which also grows with the run.
            limit = min(max(QUIET_SECONDS, (now - started) / 30), 70)
            if now - output.written_at > limit and global_rank() == 0:
                output.write(f"Still working after {timedelta(seconds=round(now - started))}.\n")

    threading.Thread(target=watch, name="scale_bema still working", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _exit(status: int) -> NoReturn:
    """Exit without clean-up, which could wait for ranks that are stuck in a collective."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
