"""What an averaging method defines: the state it keeps, its update, and how it is read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from scale_bema.averaging.blend import Blend, Update


@dataclass(frozen=True)
class Method(ABC):
    """One average of a run. Each tensor of its state starts as a copy of θ₀."""

    config: Any
    """Its `BEMAConfig`."""
    average: str | None = None
    """Its name, if it is an extra average."""

    name: ClassVar[str]

    def check(self) -> None:  # noqa: B027
        """Raise if the settings do not suit this method."""

    @abstractmethod
    def state_names(self) -> tuple[str, ...]:
        """The tensors that it keeps."""

    @abstractmethod
    def updates(self, step: int) -> list[Update]:
        """What an update after `step` applied steps does, in order."""

    @abstractmethod
    def reads(self, step: int) -> dict[str, Blend]:
        """The weights that it offers after `step` applied steps. One has the method's name."""

    def evaluated(self) -> tuple[str, ...]:
        """Those of its weights that the trainer evaluates and that tuning tries."""
        return (self.name,)

    def own(self, tensor: str) -> str:
        """A tensor's name in the state, apart from those of the run's other averages."""
        return f"{self.average}.{tensor}" if self.average else tensor
