"""What the report says of one run's folder."""

import math
from dataclasses import dataclass
from pathlib import Path

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.export.record import read_record
from scale_bema.metrics.log_history import TRAINER_STATE
from scale_bema.report import ending
from scale_bema.report.log import LIVE, Log, Weights, read_log
from scale_bema.run_folder.verdict import Verdict

__all__ = ["LIVE", "Run", "Weights", "read_run"]


@dataclass(kw_only=True)
class Run(Log):
    name: str
    status: str
    verdict: Verdict | None
    """None unless it is current."""
    lines: list[str]
    """The verdict in the run's own words, or else how to get one."""


def read_run(folder: Path, name: str) -> Run:
    if (log := read_log(folder)) is None:
        if not read_record(folder / file_names.BEMA_MODEL):
            raise InputError(
                f"{folder} is not the folder of a run: it has no {file_names.METRICS}, no "
                f"{TRAINER_STATE} and no {file_names.BEMA_MODEL}/."
            )
        log = Log()
    plan = ending.read_plan(folder)
    verdict = ending.current_verdict(folder, log, plan)
    lines = verdict.lines(folder) if verdict else ending.way_on(folder, log, plan)
    status = _status(folder, log, plan, verdict)
    if log.damaged_lines:
        status += f" {log.damaged_lines:,} line(s) of {file_names.METRICS} could not be read."
    return Run(**vars(log), name=name, status=status, verdict=verdict, lines=lines)


def _status(folder: Path, log: Log, plan: ending.Plan | None, verdict: Verdict | None) -> str:
    where = f"step {log.last_step:,}" + (f" of {plan.steps:,}" if plan else "")
    if plan and verdict and log.last_step >= plan.steps:
        return f"Finished at {where}."
    if (folder / file_names.STOPPED).exists():
        return f"Stopped at {where}; the same command goes on from there."
    if log.losses and math.isnan(log.losses[-1]):
        return f"The training loss is not finite at {where}, the last one logged."
    if plan:
        return f"Not finished: logged up to {where}."
    return f"Logged up to {where}." if log.last_step else "No losses are logged here."
