"""`scale_bema.json`: which weights an export holds, and a run's verdict on them.

The verdict says how the run chose the weights to ship, and what they gained. The file also marks
its folder as one that a later export may replace.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.config import BEMAConfig
from scale_bema.file_names import BEMA_MODEL, EXPORT_RECORD
from scale_bema.text import against

MIN_TEST_EXAMPLES, MIN_TEST_GROUPS = 20, 4
"""With fewer, the standard error is itself too uncertain to rely on."""


@dataclass(frozen=True)
class ExportRecord:
    weights: str
    step: int
    alpha: float | None = None
    shrink: float | None = None
    mix: dict[str, float] | None = None
    average: str | None = None
    bema: BEMAConfig | None = None
    checkpoints: list[int] | None = None
    """The steps that `scale-bema average`, or an export with another γ, combined."""
    folders: list[str] | None = None
    """The checkpoints' paths, if they were listed one by one."""
    coefficients: list[float] | None = None
    """Each checkpoint's weight before any shrink, if the result is just their weighted mean."""
    coverage: float | None = None
    """With `--gamma`: the share of that γ's window that the checkpoints could reproduce."""
    run: str | None = None
    """The run's random id, which it keeps through resumes."""
    verdict: dict[str, Any] | None = None
    """At the end of a run: how these weights were chosen, and what they gained."""

    @classmethod
    def of(cls, averages: AverageSet, choice: Choice, progress: Progress) -> "ExportRecord":
        choice = averages.resolve(choice, progress)
        config = averages.extra.get(choice.average or "", averages.main)
        if averages.blend(choice, progress) == LIVE:
            choice = Choice("live", choice.average)
        elif choice.weights == "standard" and choice.alpha is None:
            choice = replace(choice, alpha=config.alpha(progress.step))
        return cls(step=progress.step, bema=config, run=progress.run, **choice.as_json())

    def as_json(self) -> dict[str, Any]:
        stated = {name: value for name, value in vars(self).items() if value is not None}
        if self.bema:
            stated |= {"average": self.average, "bema": self.bema.as_json()}
        return {"version": 1, **stated}

    def as_json_replacing(self, export: Path) -> dict[str, Any]:
        """Like `as_json`, but keeps the verdict of the old `export` if it has the same weights."""
        record, before = self.as_json(), read_record(export)
        same = which_weights(record) == which_weights(before) and self.run == before.get("run")
        kept = {"verdict": before["verdict"]} if same and "verdict" in before else {}
        return kept | record


def which_weights(record: dict[str, Any]) -> list[Any]:
    """The fields of a record that identify its weights within one run."""
    return [record.get(key) for key in ("step", "weights", "mix", "alpha", "shrink", "average")]


def read_record(export: Path) -> dict[str, Any]:
    """The record in a folder, with at least its `step`. Empty if there is none that can be read."""
    try:
        record = json.loads((export / EXPORT_RECORD).read_bytes())
        return record if type(record["step"]) is int else {}
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return {}


@dataclass(frozen=True)
class Comparison:
    """A candidate's and the live weights' scores on the test split. Non-finite values are None."""

    examples: int
    score: float | None
    live: float | None
    gain: float | None
    """Positive if `score` is the better one."""
    standard_error: float | None
    groups: int = 0
    """How many scores the standard error rests on."""

    @property
    def loses(self) -> bool:
        """Whether the live weights are better. They are not if they have no finite score."""
        return self.live is not None and (self.gain is None or self.gain < 0)

    @property
    def is_small(self) -> bool:
        return self.examples < MIN_TEST_EXAMPLES or 0 < self.groups < MIN_TEST_GROUPS

    @property
    def clearly_wins(self) -> bool:
        """Whether the gain exceeds two standard errors, or three if the test split is small."""
        if self.gain is None:
            return self.score is not None
        return self.gain > (self.standard_error or 0) * (3 if self.is_small else 2)


@dataclass(frozen=True)
class Verdict:
    step: int
    weights: str
    """What is shipped, in words."""
    folder: str = BEMA_MODEL
    """The name of the folder to ship."""
    why_untuned: str | None = None
    metric: str = "loss"
    maximize: bool = False
    selection_examples: int = 0
    fit: str | None = None
    """The winner on the selection split."""
    trials: list[tuple[str, float | None]] = field(default_factory=list)
    """Each candidate, with its score on the selection split."""
    test: Comparison | None = None
    """The test of the shipped weights, or of the `rejected` ones if there are any."""
    rejected: str | None = None
    """If the live weights are shipped, the best of the averages."""

    def lines(self, run: Path) -> list[str]:
        """What the run in the folder `run` prints at its end."""
        lines = [f"Ship {run / self.folder}", f"It holds {self.weights} at step {self.step:,}."]
        if self.why_untuned:
            lines.append(f"Nothing was tuned: {self.why_untuned}.")
        tested = self.rejected  # named where "its" could mean other weights
        if self.test and not self.rejected and self.fit not in (None, self.weights):
            lines.append(f"Tuning found {self.fit}, which did not clearly do better in the test.")
            tested = self.weights
        if self.test:
            subject = f"the {self.metric} of {tested}" if tested else f"its {self.metric}"
            lines.append(self._describe(self.test, subject))
        elif self.trials:
            lines.append(
                f"No average beat them on {self.selection_examples:,} held-out example(s)."
            )
        return lines

    def _describe(self, test: Comparison, subject: str) -> str:
        start = f"On {test.examples:,} held-out example(s) that took no part in tuning, {subject}"
        if test.score is None:
            return f"{start} is not finite."
        if test.live is None or test.gain is None:
            return f"{start} is {test.score:.4f}, and that of the live weights is not finite."
        text = f"{start} is {against(test.score, test.live)} for the live weights: "
        text += f"{'a gain of' if test.gain >= 0 else 'worse by'} {abs(test.gain):.4f}"
        if test.standard_error is not None:
            text += f" ± {test.standard_error:.4f} (standard error)"
        if test.is_small:
            return f"{text}. That is too little data to be sure."
        if test.standard_error is None:
            return f"{text}. Its standard error is not known."
        within_noise = abs(test.gain) <= 2 * test.standard_error
        return f"{text}. That is within noise." if within_noise else f"{text}."
