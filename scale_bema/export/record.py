"""`scale_bema.json`: which weights an export holds. It also marks the folder as replaceable."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.config import BEMAConfig
from scale_bema.file_names import EXPORT_RECORD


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
    """Their paths, if it was given a list of them."""
    coefficients: list[float] | None = None
    """The weight of each, before any shrink, if the average is a weighted mean of them alone."""
    coverage: float | None = None
    """For another γ than the run kept: the share of its window that the checkpoints gave."""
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

    def as_json_over(self, export: Path) -> dict[str, Any]:
        """For replacing `export`. If that held the same weights, they keep their verdict."""
        record, before = self.as_json(), read_record(export)
        same = which_weights(record) == which_weights(before) and self.run == before.get("run")
        kept = {"verdict": before["verdict"]} if same and "verdict" in before else {}
        return kept | record


def which_weights(record: dict[str, Any]) -> list[Any]:
    """What is equal in the records of two exports of one run if they hold the same weights."""
    return [record.get(key) for key in ("step", "weights", "mix", "alpha", "shrink", "average")]


def read_record(export: Path) -> dict[str, Any]:
    """The record in a folder, with at least its `step`. Empty if there is none that can be read."""
    try:
        record = json.loads((export / EXPORT_RECORD).read_bytes())
        return record if type(record["step"]) is int else {}
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return {}
