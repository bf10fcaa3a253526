"""Naming one of the sets of weights that a run holds."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from scale_bema.errors import InputError


@dataclass(frozen=True)
class Choice:
    """Which of the weights that a run holds to swap in or export."""

    weights: str = "bema"
    """The "live" weights, a method's name, or "bema": the average as its own method defines it."""
    average: str | None = None
    """The name of an extra average. None is the main one."""
    alpha: float | None = None
    """An α in place of the schedule's."""

    shrink: float | None = None
    """The share of the way to θ₀ by which a power average is moved."""

    def __post_init__(self) -> None:
        for name, value in self.values.items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise InputError(f"{name} must be a number, not {value!r}.")
            if not math.isfinite(value):
                raise InputError(f"{name} must be finite, not {value}.")
            object.__setattr__(self, name, float(value))

    @property
    def values(self) -> dict[str, float]:
        """The numbers that it sets in place of the standard ones."""
        given = {"alpha": self.alpha, "shrink": self.shrink}
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def of(cls, weights: "str | Choice", **details: Any) -> "Choice":
        if not isinstance(weights, Choice):
            return cls(weights, **details)
        if any(value is not None for value in details.values()):
            raise InputError("What `tune` chose already names its average, alpha and shrink.")
        return weights
