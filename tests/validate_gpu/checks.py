"""Runs a file of checks in a pytest of its own, and again for those after a crash or a hang."""

import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from tests import ROOT
from tests.validate_gpu.processes import Runner
from tests.validate_gpu.report import Report, Result

_MOST_TELLING = ["test_kernels", "test_contract", "test_waits", "test_callback", "test_trainer"]
_PYTEST = "-m pytest -q --fail-on-skip --tb=short -p no:cacheprovider -p tests.validate_gpu.events"


def in_order() -> list[Path]:
    files = {path.stem: path.relative_to(ROOT) for path in ROOT.glob("tests/gpu/test_*.py")}
    return [files[name] for name in dict.fromkeys(_MOST_TELLING + sorted(files)) if name in files]


def run(file: Path, python: Sequence[str], runner: Runner, report: Report, limit: float) -> None:
    """`limit` is how many seconds one check may take."""
    names = [""]  # the whole file
    while names and not runner.why_stop():
        with tempfile.NamedTemporaryFile(dir=runner.scratch) as events:
            progress = _Progress(events, str(file), report, limit)
            options = [f"--events={events.name}", f"-ofaulthandler_timeout={0.9 * limit}"]
            targets = [f"{file}::{name}".removesuffix("::") for name in names]
            ended = runner.run([*python, *_PYTEST.split(), *options, *targets], progress.watch)
            progress.watch()
        if running := progress.having("running"):
            seconds = time.monotonic() - progress.latest
            result = Result("failed", seconds, f"unfinished: {ended.problem}", ended.output)
            report.record(str(file), running[0], result)
        elif not progress.explains(ended.problem):
            result = Result("failed", ended.seconds, ended.problem or "no checks", ended.output)
            report.record(str(file), "pytest", result)
        names = progress.having("not run") if running else []


class _Progress:
    """Passes the events of one pytest on to the report."""

    def __init__(self, events: BinaryIO, file: str, report: Report, limit: float) -> None:
        self._events, self._file, self._report, self._limit = events, file, report, limit
        self._unread = b""
        self._outcomes: dict[str, str] = {}
        self.latest = time.monotonic()

    def watch(self) -> str | None:
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        for event in map(json.loads, lines):
            name = event.pop("name").partition("::")[2] or "import"
            self._outcomes[name], self.latest = event["outcome"], time.monotonic()
            self._report.record(self._file, name, Result(**event))
        hung = time.monotonic() - self.latest > self._limit
        return f"no result within {self._limit:.0f} s" if hung else None

    def having(self, outcome: str) -> list[str]:
        return [name for name, own in self._outcomes.items() if own == outcome]

    def explains(self, problem: str | None) -> bool:
        """Whether the checks' outcomes account for the way in which pytest ended."""
        if set(self._outcomes.values()) == {"left out"}:
            return problem == "exit status 5"
        return bool(self.having("failed") or (self._outcomes and not problem))
