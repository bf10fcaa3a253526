"""`scale_bema.json`: which weights an export holds. It also marks the folder as replaceable."""

from dataclasses import dataclass
from typing import Any

from scale_bema.averaging.average_set import AverageSet, Progress
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.choice import Choice
from scale_bema.averaging.config import BEMAConfig


@dataclass(frozen=True)
class ExportRecord:
    weights: str
    step: int
    alpha: float | None = None
    shrink: float | None = None
    average: str | None = None
    bema: BEMAConfig | None = None
    checkpoints: list[int] | None = None
    """The steps that `scale-bema average` averaged."""
    folders: list[str] | None = None
    """Their paths, if it was given a list of them."""
    coefficients: list[float] | None = None
    """The weight of each, before any shrink, if the average is a weighted mean of them alone."""

    @classmethod
    def of(cls, averages: AverageSet, choice: Choice, progress: Progress) -> "ExportRecord":
        blend, method = averages.blend(choice, progress), averages.method(choice)
        weights = method.name if choice.weights == "bema" else choice.weights
        weights = "live" if blend == LIVE else weights
        alpha = blend.alpha if weights == "bema" else None
        shrink = None if blend == LIVE else choice.shrink
        return cls(weights, progress.step, alpha, shrink, choice.average, method.config)

    def as_json(self) -> dict[str, Any]:
        stated = {name: value for name, value in vars(self).items() if value is not None}
        if self.bema:
            stated |= {"average": self.average, "bema": self.bema.as_json()}
        return {"version": 1, **stated}
