"""A run's status and, if it has ended, the verdict that it stored on which weights to ship."""

import math
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from scale_bema import file_names
from scale_bema.checkpoint import steps
from scale_bema.errors import InputError
from scale_bema.export.record import Verdict, read_record, which_weights
from scale_bema.file_names import BEMA_MODEL, LIVE_MODEL, MERGED_MODEL
from scale_bema.metrics.log_history import TRAINER_STATE
from scale_bema.report.earlier_verdicts import earlier_verdict
from scale_bema.report.records import Log, read_log, read_stored, validated

_MODELS = (*file_names.MODELS, file_names.TUNED_MODEL, file_names.POWER_MODEL)


@dataclass(kw_only=True)
class Run(Log):
    name: str
    status: str
    verdict: Verdict | None
    """None unless the run has a verdict for its last step."""
    lines: list[str]
    """The verdict as the run printed it, or else advice on how to get one."""


@dataclass(frozen=True)
class _Plan:
    """What the trainer or Megatron's `pretrain` set out to do. Other programs record no plan."""

    steps: int
    megatron: bool = False
    averages: bool = True
    lora: bool = False


def read_run(folder: Path, name: str) -> Run:
    if (log := read_log(folder)) is None:
        if not read_record(folder / file_names.BEMA_MODEL):
            raise InputError(
                f"{folder} is not the folder of a run: it has no {file_names.METRICS}, no "
                f"{TRAINER_STATE} and no {file_names.BEMA_MODEL}/."
            )
        log = Log()
    plan = _read_plan(folder)
    verdict = _current_verdict(folder, log, plan)
    lines = verdict.lines(folder) if verdict else _advice(folder, log, plan)
    status = _status(folder, log, plan, verdict)
    if log.damaged_lines:
        status += f" {log.damaged_lines:,} line(s) of {file_names.METRICS} could not be read."
    return Run(**vars(log), name=name, status=status, verdict=verdict, lines=lines)


def _status(folder: Path, log: Log, plan: _Plan | None, verdict: Verdict | None) -> str:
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


def _read_plan(folder: Path) -> _Plan | None:
    match read_stored(folder / file_names.PRETRAIN_PLAN):
        case {"steps": int(planned)}:
            return _Plan(planned, megatron=True)
    match read_stored(folder / file_names.CONFIG):
        case {"steps": int(planned), "bema": {"enabled": bool(averages)}, **others}:
            has_lora = isinstance(lora := others.get("lora"), dict) and lora.get("enabled") is True
            return _Plan(planned, averages=averages, lora=has_lora)
    return None


def _current_verdict(folder: Path, log: Log, plan: _Plan | None) -> Verdict | None:
    """The verdict of the last logged step, if the run ended there and wrote all its folders."""
    if plan:
        exited = plan.megatron and (folder / file_names.STOPPED).exists()
        if log.last_step < plan.steps and not exited:
            return None
        if not plan.megatron and read_record(folder / LIVE_MODEL).get("step") != log.last_step:
            return None
    source = BEMA_MODEL if plan is None or plan.averages else LIVE_MODEL
    record = read_record(folder / source)
    if plan and not plan.averages:
        verdict = Verdict(log.last_step, "the live weights", MERGED_MODEL if plan.lora else source)
    elif not record or not _is_final_export(folder, record["step"], log, plan):
        return None
    elif "verdict" in record:
        if record["verdict"] is None:  # A later launch resumed the run and set it to null.
            return None
        name = f"The verdict in {folder / source / file_names.EXPORT_RECORD}"
        verdict = validated(Verdict, record["verdict"], name)
        if verdict.step != record["step"]:
            raise InputError(f"{name} is not of the step of those weights, {record['step']}.")
    else:  # Earlier releases stored no verdict.
        step = log.last_step if plan else record["step"]
        losses = {w.kind: loss for w, loss in log.held_out.get(step, {}).items() if not w.average}
        return earlier_verdict(folder, step, losses, _live_folder(folder, step))
    # A kill may have come between writing bema/ and merged/.
    shipped = read_record(folder / verdict.folder)
    return verdict if which_weights(shipped) == which_weights(record) else None


def _advice(folder: Path, log: Log, plan: _Plan | None) -> list[str]:
    """What to say in place of a verdict: which folders are stale, and how to get weights."""
    lines = []
    for name in _MODELS:
        step = read_record(folder / name).get("step")
        if step not in (None, log.last_step, log.applied_steps):
            lines.append(f"{folder / name} is left from step {step:,}.")
    lines.append("This folder has no verdict on the last step.")
    if plan is None:
        return lines
    lines.append("If the job was interrupted, the same command resumes it.")
    if saved := steps.checkpoints(folder / file_names.CHECKPOINTS):
        step = max(saved)
        words = ["scale-bema", "export", str(saved[step].absolute())]
        words.append(f"--output_dir={folder.absolute() / f'step-{step}'}")
        if not plan.averages:
            words.append("--weights=live")
        if plan.lora:
            words.append("--merge_adapter")
        lines.append(f"For the weights of step {step:,}: {shlex.join(words)}")
    return lines


def _is_final_export(folder: Path, step: int, log: Log, plan: _Plan | None) -> bool:
    """Whether `bema/`, which holds the weights of `step`, was written when the logged run ended.

    A lower step can be right: the best one under `load_best_model_at_end`, or one that leaves out
    skipped steps which this log does not show. Only the files' times can then tell.
    """
    if plan is None:
        logs = [folder / file_names.METRICS, *folder.glob(f"checkpoint-*/{TRAINER_STATE}")]
        return step >= log.applied_steps or _export_is_newer(folder, logs)
    # A run that began from another's checkpoint may have skipped steps before its log starts.
    unexplained = log.applied_steps - step
    launches = [folder / file_names.ATTEMPTS]
    return not unexplained or (
        0 < unexplained < log.first_step and _export_is_newer(folder, launches)
    )


def _export_is_newer(folder: Path, others: Iterable[Path]) -> bool:
    written = (folder / BEMA_MODEL / file_names.EXPORT_RECORD).stat().st_mtime
    return all(path.stat().st_mtime <= written for path in others if path.exists())


def _live_folder(folder: Path, step: int) -> str:
    """The name of the folder with the live weights of `step`. Empty if there is none."""
    # Megatron's checkpoint is complete only once its tracker names it.
    complete = {
        LIVE_MODEL: read_record(folder / LIVE_MODEL).get("step") == step,
        f"iter_{step:07d}": read_stored(folder / "latest_checkpointed_iteration.txt") == step,
        f"checkpoint-{step}": (folder / f"checkpoint-{step}" / TRAINER_STATE).exists(),
    }
    return next((name for name in complete if complete[name] and (folder / name).is_dir()), "")
