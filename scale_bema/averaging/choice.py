"""Naming one of the sets of weights that a run holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from scale_bema.errors import InputError

_NAMES = {"live": "the live weights", "power": "the power average", "standard": "standard BEMA"}


@dataclass(frozen=True)
class Choice:
    """Which of the weights that a run holds to swap in or export."""

    weights: str = "bema"
    """One of `WEIGHTS`, or "mix". "bema" is the configured method's, tuned if `tune` has run."""
    average: str | None = None
    """The name of an extra average. None is the main one."""
    alpha: float | None = None
    """An α in place of the schedule's."""
    shrink: float | None = None
    """The share of the way to θ₀ by which a power average is moved."""
    mix: tuple[tuple[str, float], ...] = ()
    """For "mix", each ingredient's name and weight. The weights add up to 1."""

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

    def __str__(self) -> str:
        if self.mix:
            terms = " ".join(_term(name, weight) for name, weight in self.mix)
            return f"the mix {terms.removeprefix('+ ')}"
        words = _NAMES.get(self.weights, f"the {self.weights.upper()}")
        words += f" of the average {self.average}" if self.average else ""
        return words + "".join(f" at {name} = {value:.3g}" for name, value in self.values.items())

    def as_json(self) -> dict[str, Any]:
        stated = {"weights": self.weights, "average": self.average, "mix": dict(self.mix)}
        return {name: value for name, value in stated.items() if value} | self.values

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Choice":
        details = {name: record.get(name) for name in ("average", "alpha", "shrink")}
        return cls(record["weights"], mix=tuple(record.get("mix", {}).items()), **details)

    @classmethod
    def of(cls, weights: "str | Choice", **details: Any) -> "Choice":
        if not isinstance(weights, Choice):
            return cls(weights, **details)
        if any(value is not None for value in details.values()):
            raise InputError("What `tune` chose already names its average, alpha and shrink.")
        return weights


def _term(ingredient: str, weight: float) -> str:
    """As in "+ 0.20·wide", or for an extra average's "− 0.05·wide[slow]"."""
    average, _, kind = ingredient.rpartition(".")
    return f"{'−' if weight < 0 else '+'} {abs(weight):.2f}·{kind}{average and f'[{average}]'}"
