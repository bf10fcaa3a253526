"""The two kinds of step in a run: a file of checks under pytest, and a benchmark."""

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

from tests import ROOT
from tests.validate_gpu.processes import Ended, Runner
from tests.validate_gpu.report import Report, Step

BENCHMARKS = ["gpu_update", "gpu_step", "kernels"]

_FIRST = ["test_kernels", "test_contract", "test_waits", "test_callback", "test_trainer"]
_PYTEST = "-m pytest --fail-on-skip --tb=short --color=no -p no:cacheprovider"
# pytest's last line, such as "=== 1 failed, 9 passed in 3.20s ===". A crash leaves none.
_SUMMARY = re.compile(r"^=+ (.*) in [\d.]+s.* =+$", re.MULTILINE)


def files_of_checks() -> list[Path]:
    """The most basic go first, in case time runs out."""
    files = {path.stem: path.relative_to(ROOT) for path in ROOT.glob("tests/gpu/test_*.py")}
    return [files[name] for name in dict.fromkeys(_FIRST + sorted(files)) if name in files]


def run_checks(
    step: Step, python: Sequence[str], runner: Runner, report: Report, limit: float
) -> None:
    """Run the file `step.name`, and go on after a check that crashes or takes `limit` seconds."""
    pytest = [*python, *_PYTEST.split()]
    # With -v pytest prints each outcome at once, so that a killed run leaves what it had found.
    # faulthandler prints the stack of a check that hangs, shortly before we stop it.
    options = ["-v", "--durations=0", f"-ofaulthandler_timeout={0.9 * limit}"]
    targets, attempts = [step.name], []
    while targets and not runner.why_stop():
        ended = runner.run([*pytest, *options, *targets], _Watch(step, report, limit))
        attempts.append(ended)
        step.output = "\n".join(attempt.output for attempt in attempts)
        cut_short = ended.stopped or not _SUMMARY.search(ended.output)
        targets = _remaining(pytest, targets, ended.output, runner) if cut_short else []
    if attempts:
        passed = all(not each.problem and _SUMMARY.search(each.output) for each in attempts)
        step.seconds = sum(attempt.seconds for attempt in attempts)
        step.note = "; then ".join(map(_describe, attempts))
        report.finish(step, passed)


class _Watch:
    """Copies what pytest prints into the report, and notices a check that hangs."""

    def __init__(self, step: Step, report: Report, limit: float) -> None:
        self._step, self._report, self._limit = step, report, limit
        self._earlier_output = step.output
        self._checks_begun, self._last_begun_at = 0, time.monotonic()

    def __call__(self, output: str) -> str | None:
        if self._step.output != self._earlier_output + output:
            self._step.outcome, self._step.output = "running", self._earlier_output + output
            self._report.write()
        if (begun := output.count(".py::")) > self._checks_begun:
            self._checks_begun, self._last_begun_at = begun, time.monotonic()
        hung = time.monotonic() - self._last_begun_at > self._limit
        return f"no result within {self._limit:.0f} s" if hung else None


def _remaining(pytest: list[str], targets: list[str], output: str, runner: Runner) -> list[str]:
    """The checks to run after one has crashed or hung.

    Those that failed before it run again, since pytest prints tracebacks only at its end.
    """
    if runner.why_stop() or ".py::" not in output:  # a second import would end as the first did
        return []
    file = targets[0].partition("::")[0]
    collected = runner.run([*pytest, "--collect-only", "-q", *targets]).output
    names = re.findall(r"^\S*\.py::(.*)$", collected, re.MULTILINE)
    if not (begun := [name for name in names if f".py::{name} " in output]):
        return []
    passed = [name for name in begun if f".py::{name} PASSED" in output]
    return [f"{file}::{name}" for name in names if name not in passed and name != begun[-1]]


def _describe(ended: Ended) -> str:
    """pytest's own summary, and how its process ended."""
    summary = _SUMMARY.findall(ended.output)[-1:] or ["pytest did not finish"]
    return summary[0] + (f" ({ended.problem})" if ended.problem else "")


def run_benchmark(step: Step, python: Sequence[str], runner: Runner, report: Report) -> None:
    """Run the part `step.name` of `benchmarks.hook`, and take its table and its targets."""
    if runner.why_stop():
        return
    step.outcome = "running"
    report.write()
    folder = runner.scratch / "benchmarks"
    options = [f"--output_dir={folder}", *(["--tiny", "--rounds=1"] if report.pretend else [])]
    ended = runner.run([*python, "-m", "benchmarks.hook", step.name, *options])
    step.seconds = ended.seconds
    if ended.problem:
        step.note, step.output = ended.problem, ended.output
    else:
        report.tables.append((folder / f"{step.name}.md").read_text())
        report.targets += json.loads((folder / f"{step.name}.json").read_text())["targets"]
    report.finish(step, passed=not ended.problem)
