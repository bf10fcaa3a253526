"""Validate this machine's GPUs with its own Python and the kit, and write one report."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

try:
    from tests import ROOT
    from tests.validate_gpu import machine, processes, steps
    from tests.validate_gpu.report import Report, Step
except ModuleNotFoundError as error:
    sys.exit(
        f"{sys.executable} has no {error.name}. Choose the Python that has torch and "
        f"Transformers, with `make gpu PYTHON=...`."
    )

# Shares of the time limit.
_CLEANING_UP = 0.02
_FOR_BENCHMARKS = 0.2
_FOR_ONE_CHECK = 0.45


def file_of_checks(name: str) -> Path:
    """A path, or the name of a file in tests/gpu."""
    for path in (Path("tests/gpu", name), Path(name)):
        if (ROOT / path).is_file():
            return path
    known = ", ".join(path.name for path in steps.files_of_checks())
    raise argparse.ArgumentTypeError(f"there is no {name}. tests/gpu has {known}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.validate_gpu", description=__doc__)
    add = parser.add_argument
    add("--kit", type=Path, default=Path("gpu-kit"), help="the folder of wheels")
    add("--report", type=Path, default=Path("runs/gpu.md"))
    add("--minutes", type=float, default=8, help="the time limit")
    add("--pretend", type=int, choices=range(9), default=0, help="rehearse on pretend cards")
    cores = len(os.sched_getaffinity(0))
    add("--jobs", type=int, default=max(1, cores // 4), help="files of checks that run at once")
    add("--checks", type=file_of_checks, nargs="*", default=steps.files_of_checks(), metavar="FILE")
    add("--benchmarks", nargs="*", choices=steps.BENCHMARKS, default=steps.BENCHMARKS)
    args = parser.parse_args()
    if args.minutes <= 0 or args.jobs < 1:
        parser.error("--minutes and --jobs must be positive")
    if not (args.checks or args.benchmarks):
        parser.error("neither checks nor benchmarks are selected")
    return args


def validate(args: argparse.Namespace, runner: processes.Runner, report: Report) -> None:
    python = [sys.executable]
    if args.pretend:
        python += ["-m", "tests.gpu.pretend", "--gpus", str(args.pretend), sys.executable]
    report.facts["Commit"] = machine.commit(runner)
    machine.install_kit(args.kit, runner)
    report.facts |= machine.versions(runner)
    found = machine.devices(python, runner)
    report.pretend |= found["pretend"]
    driver = "none" if report.pretend else machine.driver(runner)
    gpus = {"GPUs": ", ".join(found["cards"]), "Driver": driver, "CUDA": str(found["cuda"])}
    report.facts = gpus | report.facts

    checks, benchmarks = report.steps[: len(args.checks)], report.steps[len(args.checks) :]
    limit = 60 * args.minutes
    reserved = _FOR_BENCHMARKS * limit if benchmarks else 0
    runner.deadline -= reserved
    with ThreadPoolExecutor(args.jobs) as pool:
        how = python, runner, report, _FOR_ONE_CHECK * limit
        list(pool.map(lambda step: steps.run_checks(step, *how), checks))
    report.stopped = runner.why_stop() and f"The checks were stopped: {runner.why_stop()}."
    processes.kill_leftovers()  # the benchmarks need the card to themselves
    runner.deadline += reserved
    for step in benchmarks:
        steps.run_benchmark(step, python, runner, report)


def main() -> int:
    args = parse()
    deadline = time.monotonic() + 60 * args.minutes * (1 - _CLEANING_UP)
    planned = [Step(str(name)) for name in (*args.checks, *args.benchmarks)]
    report = Report(args.report, bool(args.pretend), planned)
    report.facts["Started"] = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    report.facts["Options"] = f"`{shlex.join(sys.argv[1:])}`"
    try:
        report.write()
    except OSError as error:
        sys.exit(f"The report cannot be written to {args.report}: {error}")

    processes.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
        runner = processes.Runner(Path(scratch), machine.environment(Path(scratch)), deadline)

        def interrupt(number: int, _: object) -> None:
            runner.interrupted = f"interrupted by {signal.Signals(number).name}"

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, interrupt)
        try:
            validate(args, runner, report)
        except machine.NotReady as error:
            report.stopped = str(error).strip()
        finally:
            processes.kill_leftovers()
    report.finished = True
    report.write()
    if report.stopped:
        print(report.stopped, file=sys.stderr)
    print(f"{report.verdict()} The report is {args.report}.")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
