"""The trainer's settings under `bema`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.config import BEMAConfig
from scale_bema.errors import InputError

_AVERAGE_SETTINGS = [setting.name for setting in fields(BEMAConfig)]


@dataclass
class BEMASettings:
    """Weight averaging, as in docs/method.md.

    Unset values are `BEMAConfig`'s defaults.
    """

    enabled: bool | None = None
    """Average the weights. A bare `--bema`, or any other setting here, turns it on."""
    update_freq: int | None = None
    """Steps between updates. By default chosen to suit the run's length."""
    ema_power: float | None = None
    """How fast β, the newest weights' share of the EMA, decays. By default 0.5."""
    bias_power: float | None = None
    """How fast α, the size of the bias correction, decays. By default 0.2. 0 is the strongest
    correction, not none."""
    lag: float | None = None
    """Steps of head start for the schedules of α and β. By default 10."""
    update_after: int | None = None
    """The step at which the average starts. By default 0."""
    multiplier: float | None = None
    """How far one step moves the schedules of α and β. By default 1."""
    min_ema_multiplier: float | None = None
    """The least that β decays to. By default 0."""
    method: str | None = None
    """The kind of average, such as `bema`, `ema` or `power`. By default `auto`: BEMA with its
    correction measured."""
    decay: float | None = None
    """A constant decay for each update, in place of β's schedule."""
    gamma: float | None = None
    """The power average weighs step τ by τ^γ. By default 17."""
    extra: dict[str, dict[str, int | float | str | None]] = field(default_factory=dict)
    """More averages, each with the settings in which it differs: `{slow: {update_freq: 50}}`."""
    offload: Literal["theta0", "all"] | None = None
    """The part of the state to keep in pinned host memory."""
    tune: bool | None = None
    """At the end, fit the weights to ship on the held-out examples. By default on whenever
    averaging is. False turns it off, whatever else is set."""
    tune_examples: int | None = None
    """How many held-out examples that fit takes; the others test its result. By default a
    quarter, and at most 256."""

    def __post_init__(self) -> None:
        if self.tune_examples is not None and self.tune_examples < 1:
            raise InputError(f"bema.tune_examples must be at least 1, not {self.tune_examples}.")
        for name, own in self.extra.items():
            if unknown := own.keys() - _AVERAGE_SETTINGS:
                raise InputError(
                    f"bema.extra.{name} has no setting {min(unknown)!r}. It takes "
                    f"{', '.join(_AVERAGE_SETTINGS)}."
                )
        self.averages()

    @property
    def tunes(self) -> bool:
        """Whether a run that averages also tunes."""
        return self.tune is not False

    def given(self) -> dict[str, Any]:
        """The settings that shape the averages, as far as they are set."""
        values = {name: getattr(self, name) for name in _AVERAGE_SETTINGS}
        values["extra"] = self.extra or None
        return {name: value for name, value in values.items() if value is not None}

    def averages(self) -> AverageSet | None:
        """The run's averages, or None if averaging is off."""
        asked = self.given() or self.offload or self.tune or self.tune_examples
        on = asked if self.enabled is None else self.enabled
        return AverageSet.from_json(self.given()) if on else None
