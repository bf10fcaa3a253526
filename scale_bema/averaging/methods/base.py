"""What an averaging method defines: the state it keeps, its update, and how it is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from scale_bema.averaging.blend import Blend, Update


class Clock(NamedTuple):
    """Where an average stands, in applied optimizer steps."""

    step: int
    origin: int
    """The step at which the average started."""
    updated: int
    """The step of the latest update that its state includes, or `origin`."""


@dataclass(frozen=True)
class Method(ABC):
    """One average of a run. Each tensor of its state starts as a copy of θ₀."""

    config: Any
    """Its `BEMAConfig`."""
    average: str | None = None
    """Its name, if it is an extra average."""

    name: ClassVar[str]
    offers: ClassVar[tuple[str, ...]]
    """The weights that can be read from its state, its own first."""
    ignores: ClassVar[tuple[str, ...]] = ("gamma",)
    """The settings that have no effect on it."""
    takes: ClassVar[str | None] = None
    """The field of `Choice` that sets a number in a read of its own weights. It needs θ₀."""

    def check(self) -> None:  # noqa: B027
        """Raise if the settings do not suit this method."""

    @abstractmethod
    def state_names(self) -> tuple[str, ...]:
        """The tensors that it keeps. The first is its `key`."""

    @abstractmethod
    def updates(self, clock: Clock) -> list[Update]:
        """What an update does, in order."""

    @abstractmethod
    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        """`weights` is one that it `offers`, and `value` the number that it `takes`."""

    def ingredient(self, clock: Clock, *, has_theta0: bool) -> tuple[str, Blend]:
        """What it adds to the mix that tuning fits, and the name of that."""
        return self.own(self.name), self.read(self.name, clock)

    @cached_property
    def key(self) -> str:
        """Its name among the averages of a run."""
        return self.state_names()[0]

    def last_update(self, elapsed: int) -> int:
        """The latest update up to `elapsed`, or 0. Both count steps from the average's start."""
        return elapsed - elapsed % self.config.update_freq

    def first_update(self) -> int:
        return self.config.update_freq

    def own(self, tensor: str) -> str:
        """A tensor's name in the state, apart from those of the run's other averages."""
        return f"{self.average}.{tensor}" if self.average else tensor
