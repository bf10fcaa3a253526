"""Runs a part of `benchmarks.hook`, and takes its table and its targets for the report."""

import json
from collections.abc import Sequence

from tests.validate_gpu.processes import Runner
from tests.validate_gpu.report import BENCHMARKS, Report, Result

PARTS = ["gpu_update", "gpu_step", "kernels"]


def run(part: str, python: Sequence[str], runner: Runner, report: Report) -> None:
    if runner.why_stop():
        return
    report.record(BENCHMARKS, part, Result("running"))
    size = ["--tiny", "--rounds=1"] if report.pretend else []
    folder = runner.scratch / "benchmarks"
    ended = runner.run([*python, "-m", "benchmarks.hook", part, f"--output_dir={folder}", *size])
    if ended.problem:
        result = Result("failed", ended.seconds, ended.problem, ended.output)
    else:
        result = Result("passed", ended.seconds)
        report.tables.append((folder / f"{part}.md").read_text())
        report.targets += json.loads((folder / f"{part}.json").read_text())["targets"]
    report.record(BENCHMARKS, part, result)
