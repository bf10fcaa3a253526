"""What an averaging method defines: the state it keeps, its update, and how it is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from scale_bema.averaging.blend import Blend, Update


class Clock(NamedTuple):
    """Where an average stands, in applied optimizer steps."""

    step: int
    origin: int
    """The step at which the average started."""
    updated: int
    """The step of the latest update that its state includes, or `origin`."""


class Search(NamedTuple):
    """A number that enters only when weights are read, so that tuning can search it."""

    name: str
    """The field of `Choice` that sets it."""
    low: float
    high: float
    stride: float
    """The least step beyond the values tried so far."""
    resolution: float


@dataclass(frozen=True)
class Method(ABC):
    """One average of a run. Each tensor of its state starts as a copy of θ₀."""

    config: Any
    """Its `BEMAConfig`."""
    average: str | None = None
    """Its name, if it is an extra average."""

    name: ClassVar[str]
    also_offers: ClassVar[tuple[str, ...]] = ()
    """Other methods' weights that can be read from its state."""
    ignores: ClassVar[tuple[str, ...]] = ("gamma",)
    """The settings that have no effect on it."""
    search: ClassVar[Search | None] = None

    def check(self) -> None:  # noqa: B027
        """Raise if the settings do not suit this method."""

    @abstractmethod
    def state_names(self) -> tuple[str, ...]:
        """The tensors that it keeps."""

    @abstractmethod
    def updates(self, clock: Clock) -> list[Update]:
        """What an update does, in order."""

    @abstractmethod
    def read(self, weights: str, clock: Clock, value: float | None) -> Blend:
        """`weights` is its name or one that it also offers. `value` is for its `search`."""

    def evaluated(self) -> tuple[str, ...]:
        """Those of its weights that the trainer evaluates, and that tuning starts from."""
        return (self.name,)

    def standard_value(self, weights: str, clock: Clock) -> float:
        """The value of the searched number in one of the `evaluated` weights."""
        return 0.0

    def last_update(self, elapsed: int) -> int:
        """The latest update up to `elapsed`, or 0. Both count steps from the average's start."""
        return elapsed - elapsed % self.config.update_freq

    def first_update(self) -> int:
        return self.config.update_freq

    def mean_interval(self, elapsed: int) -> float:
        """The mean number of steps between two updates, in a run of that length."""
        return self.config.update_freq

    def own(self, tensor: str) -> str:
        """A tensor's name in the state, apart from those of the run's other averages."""
        return f"{self.average}.{tensor}" if self.average else tensor
