"""Verdicts for runs whose `bema/` has none: earlier releases shipped `tuned/` or `power/`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from scale_bema.averaging.methods import METHODS
from scale_bema.export.record import Verdict, read_record
from scale_bema.file_names import BEMA_MODEL, BEST_MODEL, POWER_MODEL, TUNED_MODEL, TUNING
from scale_bema.report.records import read_stored, validated
from scale_bema.text import against


@dataclass(frozen=True)
class EarlierVerdict(Verdict):
    """`test` is unset, as those releases stored no test size. `folder` is "" if it is unknown."""

    evidence: str = ""

    def lines(self, run: Path) -> list[str]:
        if not self.folder:
            return ["Use the live weights, wherever the training script saved them.", self.evidence]
        return [*Verdict(self.step, self.weights, self.folder).lines(run), self.evidence]


@dataclass(frozen=True)
class _Trial:
    weights: str
    loss: float = math.nan
    """The value of the record's `metric`."""
    average: str | None = None
    alpha: float | None = None
    shrink: float | None = None
    searched: bool = False

    def __str__(self) -> str:
        words = f"the {self.weights} weights"
        if self.weights == "bema":
            searched = self.searched and self.alpha is not None
            words = f"BEMA at α = {self.alpha:.3g}" if searched else "standard BEMA"
        elif self.weights == "power":
            words = "the power average"
            words += f" with a shrink of {self.shrink:.3g} towards θ₀" if self.shrink else ""
        elif self.weights in METHODS:
            words = f"the {self.weights.upper()}"
        return words if self.average is None else f"{words} of the average {self.average}"


@dataclass(frozen=True)
class _Tuning:
    """`tuning.json`. Version 1 has no `shrink`, `metric` or `maximize`, and may lack `unseen`."""

    version: Literal[1, 2]
    step: int
    examples: int
    best: _Trial
    trials: list[_Trial]
    metric: str = "loss"
    maximize: bool = False
    unseen: dict[str, float | None] = field(default_factory=dict)
    """The metric of each kind of weights on the test split."""


def earlier_verdict(
    run: Path, logged_step: int, losses: Mapping[str, float], live_folder: str
) -> EarlierVerdict:
    """What the run said to ship, or the live weights if its figures show that to be worse.

    Args:
        logged_step: The step of `bema/` as the log counts it, with skipped steps.
        losses: The held-out losses logged there, by kind of weights.
        live_folder: The name of the folder with that step's live weights, or else "".
    """
    record, power = read_record(run / BEMA_MODEL), read_record(run / POWER_MODEL)
    step, kind = record["step"], str(record.get("weights"))
    steps = {step, read_record(run / BEST_MODEL).get("step", step)}
    scores: Mapping[str, float | None] = losses
    examples = "the held-out examples"
    if tuning := _current_tuning(run, steps, logged_step):
        kind, tuned_at = "tuned", read_record(run / TUNED_MODEL)["step"]
        verdict = EarlierVerdict(
            tuned_at,
            str(tuning.best),
            TUNED_MODEL,
            metric=tuning.metric,
            maximize=tuning.maximize,
            selection_examples=tuning.examples,
            trials=[(str(trial), trial.loss) for trial in tuning.trials],
        )
        if tuning.unseen:
            scores, examples = tuning.unseen, f"{examples} that took no part in tuning"
    # A power/ whose record lists "checkpoints" was written by `scale-bema average`, not by the run.
    elif power.get("step") in steps and "checkpoints" not in power:
        kind, verdict = "power", EarlierVerdict(power["step"], str(_Trial("power")), POWER_MODEL)
    else:
        verdict = EarlierVerdict(step, str(_Trial(kind)), BEMA_MODEL)
        if kind in METHODS and kind not in scores:  # A Trainer logs every method as "bema".
            kind = "bema"

    if kind in scores and "live" in scores:
        score, live = (math.nan if s is None else s for s in (scores[kind], scores["live"]))
        loses = math.isnan(score) or (score < live if verdict.maximize else score > live)
        figures = f"is {against(score, live)} for the live weights"
        evidence = f"On {examples}, the {verdict.metric} of {verdict.folder}/ {figures}."
    else:  # Those releases advised against an unchecked bema/ too.
        loses = verdict.folder == BEMA_MODEL and bool(live_folder)
        evidence = f"No figure compares {verdict.folder}/ with the live weights."
    if loses:
        folder = live_folder if verdict.step == step else ""
        verdict = replace(verdict, weights="the live weights", folder=folder)
    return replace(verdict, evidence=evidence)


def _current_tuning(run: Path, steps: set[int], logged_step: int) -> _Tuning | None:
    """`tuning.json`, if both it and `tuned/` exist and were written at the run's end."""
    if read_record(run / TUNED_MODEL).get("step") not in steps or not (run / TUNING).exists():
        return None
    tuning = validated(_Tuning, read_stored(run / TUNING), str(run / TUNING))
    return tuning if tuning.step in {*steps, logged_step} else None
