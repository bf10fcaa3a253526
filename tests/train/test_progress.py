"""What a run shows while it works, in a log and on a terminal."""

import contextlib
import io
import os
import pty
import re
import threading
import time

import pytest

from tests.engines.deepspeed.launch import on_ranks
from tests.train import runs

pytestmark = pytest.mark.slow


def slowed(owner, name, seconds):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: time.sleep(seconds) or function(*args, **kwargs))


def slow_launch(argv):
    """Each step and each held-out batch takes 0.1 s more."""
    from scale_bema.train.job import Job

    slowed(Job, "batch", 0.1)
    assert isinstance(runs.launch(argv), dict)


def logged(argv):
    from scale_bema.hook import reporting

    class Hurried(threading.Event):
        def wait(self, timeout=None):
            return super().wait(timeout and timeout / 500)

    reporting.threading = type("threading", (), {"Event": Hurried, "Thread": threading.Thread})
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        slow_launch(argv)
    return printed.getvalue()


def test_a_log_gets_lines_with_the_time_left(inputs, tmp_path):
    first, second = on_ranks(2, logged, runs.flags(inputs, tmp_path, "--bema"))
    for work in ("Training", "Evaluating", "Tuning"):
        assert re.search(rf"^{work}: \d+% after [\d:]+, about [\d:]+ left$", first, re.MULTILINE)
    assert first.splitlines()[-3] == f"Ship {tmp_path}/bema"
    assert "\x1b" not in first and "%" not in second


def shown_on_a_terminal(argv):
    os.environ["TERM"] = "xterm"
    screen, terminal = pty.openpty()
    chunks = []

    def read():
        with contextlib.suppress(OSError):  # how a closed terminal ends
            while chunk := os.read(screen, 1 << 16):
                chunks.append(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    with os.fdopen(terminal, "w", encoding="utf-8") as file, contextlib.redirect_stdout(file):
        slow_launch(argv)
    reader.join()
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", b"".join(chunks).decode())


def test_a_terminal_gets_bars_with_the_time_left(inputs, tmp_path):
    argv = runs.flags(inputs, tmp_path, "--bema", "--eval_every", 3)
    (shown,) = on_ranks(1, shown_on_a_terminal, argv)
    for work in ("Training", "Evaluating", "Tuning"):
        assert re.search(rf"{work} +[━╸╺ ]+\d+% [\d:]+ left", shown)
    assert shown.splitlines()[-3] == f"Ship {tmp_path}/bema"


def printed_by_a_slow_program(argv):
    from scale_bema.train import config, entry, trainer

    entry.QUIET_SECONDS = 0.1
    slowed(config, "parse_config", 0.6)  # like the imports, before anything is printed
    slowed(trainer, "read_data", 0.6)
    slowed(trainer, "build_backend", 0.6)
    slowed(trainer, "export", 2)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        entry.main([*map(str, argv)])
    return printed.getvalue()


def test_work_without_a_measure_is_not_silent_either(inputs, tmp_path):
    first, second = on_ranks(2, printed_by_a_slow_program, runs.flags(inputs, tmp_path))
    assert first.startswith("Still working after 0:00:0") and "Still" not in second
    for line in ("Reading the data.", "Loading the model.", "Writing the models."):
        assert f"{line}\nStill working after" in first
