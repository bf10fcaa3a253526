"""`tuning.json`: which weights a run's tuning tried, and which won."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import FiniteFloat, StrictInt, TypeAdapter, ValidationError

from scale_bema.averaging.methods import WEIGHTS
from scale_bema.errors import InputError
from scale_bema.file_names import TUNING

VERSION = 2
"""Version 1 is the same without `shrink`, `metric` and `maximize`."""


@dataclass(frozen=True)
class TrialRecord:
    weights: str
    average: str | None
    alpha: FiniteFloat | None
    searched: bool
    """Whether the search chose its `alpha` or `shrink`."""
    loss: float
    """The value of the record's `metric`."""
    shrink: FiniteFloat | None = None

    def __post_init__(self) -> None:
        if self.weights not in WEIGHTS or (self.searched and self.alpha is self.shrink is None):
            raise ValueError("this is not a trial")

    def __str__(self) -> str:
        if self.weights == "live":
            return "the live weights"
        words = self.weights.upper()
        if self.weights == "bema":
            words = f"BEMA at α = {self.alpha:.3g}" if self.searched else "standard BEMA"
        elif self.weights == "power":
            words = "the power average"
            words += f" with a shrink of {self.shrink:.3g} towards θ₀" if self.shrink else ""
        return words if self.average is None else f"{words} of the average {self.average}"


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    version: int
    step: StrictInt
    examples: StrictInt
    """How many held-out examples chose the winner."""
    metric: str = "loss"
    maximize: bool = False
    best: TrialRecord
    unseen: dict[str, float | None] = field(default_factory=dict)
    """The metric of each kind of weights on the other held-out examples."""
    trials: list[TrialRecord]

    def __post_init__(self) -> None:
        if self.best not in self.trials or not math.isfinite(self.best.loss):
            raise ValueError("`best` is not one of its trials with a finite loss")


def read_record(run: Path) -> TuningRecord | None:
    """None if the run has not been tuned."""
    path = run / TUNING
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(content, dict) and content.get("version", VERSION) not in (1, VERSION):
        raise InputError(f"{path} has format {content['version']!r}; the newest here is {VERSION}.")
    try:
        return TypeAdapter(TuningRecord).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its top level"
        raise InputError(f"{path} is not a tuning record. At {where}: {first['msg']}.") from None
