"""The averaging methods: the state that each keeps, how it is updated, and how it is read.

A method touches no tensor. It states its updates and reads as a `Blend` of named tensors, so a new
one is a subclass of `Method` here and an entry in `METHOD_CLASSES`, and needs no kernel.

θ is the live weights, θ₀ the weights at which averaging began, and t the optimizer steps applied.
"""

import functools
from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from scale_bema.averaging.blend import LIVE, THETA, THETA0, Blend, Update, mixed
from scale_bema.errors import InputError

if TYPE_CHECKING:
    from scale_bema.averaging.average_set import Progress
    from scale_bema.averaging.config import BEMAConfig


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

    config: "BEMAConfig"
    average: str | None = None
    """Its name, if it is an extra average."""

    name: ClassVar[str]
    readable_weights: ClassVar[tuple[str, ...]]
    """The weights that can be read from its state, its own first."""
    unused_settings: ClassVar[tuple[str, ...]] = ("gamma",)
    """The fields of `BEMAConfig` that have no effect on it."""
    read_argument: ClassVar[str | None] = None
    """The argument, "alpha" or "shrink", with which a read may move its weights along θ − θ₀."""

    @abstractmethod
    def state_names(self) -> tuple[str, ...]:
        """The tensors that it keeps. The first is its `key`."""

    @abstractmethod
    def updates(self, clock: Clock) -> list[Update]:
        """The changes to make at `clock.step`, in order. `clock.updated` is the last one."""

    @abstractmethod
    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        """How to compute `weights`, one of `readable_weights`. `value` is its `read_argument`."""

    def check(self) -> None:  # noqa: B027
        """Raise if the settings do not suit this method."""

    def ingredient(self, clock: Clock, *, has_theta0: bool) -> tuple[str, Blend]:
        """The name and the weights with which it enters the mix that tuning fits."""
        return self.prefixed(self.name), self.read(self.name, clock)

    def last_update(self, elapsed: int) -> int:
        """The latest update up to `elapsed`, or 0. Both count steps from the average's start."""
        return elapsed - elapsed % self.config.update_freq

    def first_update(self) -> int:
        return self.config.update_freq

    # A subclass has no reason to override what follows.

    def due(self, progress: "Progress") -> list[Update]:
        """Its updates at the present step. At most steps there are none."""
        clock = self.clock(progress)
        if clock is None or clock.updated != clock.step:
            return []
        previous = clock.origin + self.last_update(clock.step - clock.origin - 1)
        return self.updates(clock._replace(updated=previous))

    def clock(self, progress: "Progress") -> Clock | None:
        """Where it stands, or None before its first update."""
        origin = progress.origins.get(self.key)
        if origin is None or not (updated := self.last_update(progress.step - origin)):
            return None
        return Clock(progress.step, origin, origin + updated)

    @cached_property
    def key(self) -> str:
        """Its name among the averages of a run."""
        return self.state_names()[0]

    def prefixed(self, tensor: str) -> str:
        """A tensor's name in the state. An extra average prefixes it with its own name."""
        return f"{self.average}.{tensor}" if self.average else tensor


class EMA(Method):
    """The exponential moving average: EMA ← EMA + β·(θ − EMA)."""

    name = "ema"
    readable_weights: ClassVar[tuple[str, ...]] = ("ema",)

    def state_names(self) -> tuple[str, ...]:
        return (self.prefixed("ema"),)

    def updates(self, clock: Clock) -> list[Update]:
        return [Update(self.prefixed("ema"), LIVE, self.config.beta(clock.step))]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        return Blend(self.prefixed("ema"))

    def ingredient(self, clock: Clock, *, has_theta0: bool) -> tuple[str, Blend]:
        """The wide average (EMA − r·θ₀) / (1 − r): the EMA without its share r of θ₀."""
        ema, share = self.prefixed("ema"), self.share_of_theta0(clock)
        if not has_theta0 or share == 1:
            return ema, Blend(ema)
        return self.prefixed("wide"), Blend(ema).moved(share / (1 - share), ema, THETA0)

    def share_of_theta0(self, clock: Clock) -> float:
        """The EMA starts at θ₀, and each update keeps 1 − β of what it held."""
        share, every = 1.0, self.config.update_freq
        for step in range(clock.origin + every, clock.updated + 1, every):
            share *= 1 - self.config.beta(step)
            if share < 1e-12:  # far below what fp32 resolves
                return 0.0
        return share


class BiasCorrectedEMA(EMA):
    """BEMA (Block and Zhang, arXiv 2508.00180): EMA + α·(θ − θ₀), computed when it is read."""

    name = "bema"
    readable_weights = ("standard", "ema")
    read_argument = "alpha"

    def state_names(self) -> tuple[str, ...]:
        return (*super().state_names(), THETA0)

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        alpha = self.config.alpha(clock.step) if value is None else value
        return Blend(self.prefixed("ema")).moved(0.0 if weights == "ema" else alpha)


class DEMA(EMA):
    """The double EMA: 2·EMA − EMA(EMA)."""

    name = "dema"
    readable_weights = ("dema", "ema")

    def state_names(self) -> tuple[str, ...]:
        return self.prefixed("ema"), self.prefixed("ema_of_ema")

    def updates(self, clock: Clock) -> list[Update]:
        ema, ema_of_ema = self.state_names()
        return [
            *super().updates(clock),
            Update(ema_of_ema, Blend(ema), self.config.beta(clock.step)),
        ]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        ema, ema_of_ema = self.state_names()
        return Blend(ema).moved(0.0 if weights == "ema" else 1.0, ema, ema_of_ema)

    ingredient = Method.ingredient  # its own weights, not the EMA's


class OUEMA(Method):
    """The Ornstein-Uhlenbeck EMA: an EMA of (θ − α·θ₀)/(1 − α)."""

    name = "ouema"
    readable_weights = ("ouema",)

    def check(self) -> None:
        first = self.config.update_after + self.config.update_freq
        if (alpha := self.config.alpha(first)) >= 1:
            raise InputError(
                f"ouema divides by 1 − α, and α is {alpha:g} at the first update "
                f"(t = {first}). It needs bias_power above 0 and lag + multiplier·t above 1."
            )

    def state_names(self) -> tuple[str, ...]:
        return self.prefixed("ouema"), THETA0

    def updates(self, clock: Clock) -> list[Update]:
        alpha = self.config.alpha(clock.step)  # (θ − α·θ₀)/(1 − α) = θ + α/(1 − α)·(θ − θ₀)
        target = Blend(THETA).moved(alpha / (1 - alpha))
        return [Update(self.prefixed("ouema"), target, self.config.beta(clock.step))]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        return Blend(self.prefixed("ouema"))


class Power(Method):
    """The power average (Karras et al., arXiv 2312.02696), which weighs step τ by τ^γ.

    Its window is a fixed share of the run so far, so it needs neither θ₀ nor the run's length.
    """

    name = "power"
    readable_weights = ("power",)
    unused_settings = (
        "update_freq",
        "ema_power",
        "bias_power",
        "lag",
        "multiplier",
        "min_ema_multiplier",
        "decay",
    )
    read_argument = "shrink"

    def state_names(self) -> tuple[str, ...]:
        return (self.prefixed("power"),)

    def updates(self, clock: Clock) -> list[Update]:
        return [Update(self.prefixed("power"), LIVE, self._beta(clock))]

    def read(self, weights: str, clock: Clock, value: float | None = None) -> Blend:
        """R = P + β·(θ − P), to include the steps since an update; then R + λ·(θ₀ − R)."""
        average = self.prefixed("power")
        recent = Blend(average).moved(self._beta(clock), THETA, average)
        return mixed({recent: 1 - value, Blend(THETA0): value}) if value else recent

    def last_update(self, elapsed: int) -> int:
        return _schedule()[bisect_right(_schedule(), elapsed) - 1]

    def first_update(self) -> int:
        return 1

    def _beta(self, clock: Clock) -> float:
        """The weight of the steps since the last update, for which the newest θ stands in."""
        before, now = clock.updated - clock.origin, clock.step - clock.origin
        return 1 - (before / now) ** (self.config.gamma + 1)


def update_steps(elapsed: int) -> list[int]:
    """0, then the step of each update of a power average, up to `elapsed`."""
    return _schedule()[: bisect_right(_schedule(), elapsed)]


@functools.cache
def _schedule() -> list[int]:
    """0, then the step of each update. They lie 1% of the run so far apart, and at least 1."""
    steps = [0]
    while steps[-1] < 2**63:
        steps.append(steps[-1] + max(1, steps[-1] // 100))
    return steps


METHOD_CLASSES: dict[str, type[Method]] = {
    kind.name: kind for kind in (BiasCorrectedEMA, EMA, OUEMA, DEMA, Power)
}

METHODS: dict[str, tuple[type[Method], ...]] = {
    "auto": (Power, BiasCorrectedEMA),
    **{name: (kind,) for name, kind in METHOD_CLASSES.items()},
}
"""The averages that each `method` keeps. Until `tune` has fitted a mix, a read gives the first."""

WEIGHTS = (*METHOD_CLASSES, "standard", "live")
"""What can be swapped in or exported, if the run keeps it."""
