"""BEMA's settings and the two schedules that follow from them."""

import functools
import inspect
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, TypeVar

from scale_bema.averaging.methods import METHODS
from scale_bema.errors import InputError

SCHEDULE_OF_BETA = ("ema_power", "min_ema_multiplier")
"""The settings that `decay` takes the place of."""

_Class = TypeVar("_Class", bound=type)


def remembers_arguments(cls: _Class) -> _Class:
    """Record which arguments a constructor was passed, for `arguments_of`.

    Their values cannot tell an argument that equals its default from one that was left out.
    """
    init = vars(cls)["__init__"]
    signature = inspect.signature(init)

    @functools.wraps(init)
    def remembering(self: object, *args: Any, **kwargs: Any) -> None:
        vars(self)["_arguments"] = frozenset(signature.bind(self, *args, **kwargs).arguments)
        init(self, *args, **kwargs)

    type.__setattr__(cls, "__init__", remembering)
    return cls


def arguments_of(instance: object) -> frozenset[str]:
    return vars(instance).get("_arguments", frozenset())


def refuse_schedule_beside_decay(given: Collection[str]) -> None:
    """`given` names the settings that the user set together with `decay`."""
    for name in SCHEDULE_OF_BETA:
        if name in given:
            raise InputError(f"decay replaces the schedule that {name} shapes. Set only one.")


@remembers_arguments
@dataclass(frozen=True)
class BEMAConfig:
    """Settings of an average. The first seven are TRL's, with its defaults."""

    update_freq: int = 400
    """Applied optimizer steps between two updates of the average."""
    ema_power: float = 0.5
    """How fast β, the weight of the newest weights in an update, decays. 0 means no averaging."""
    bias_power: float = 0.2
    """How fast the correction α decays. 0 keeps α at 1: the strongest correction, not none."""
    lag: float = 10
    """Head start of both schedules. A larger one makes early α and β smaller."""
    update_after: int = 0
    """The step whose weights are θ₀, where the average starts. It does not reset t."""
    multiplier: float = 1.0
    """How far one step moves both schedules."""
    min_ema_multiplier: float = 0.0
    """Floor under β, from 0 to 1."""
    method: str = "auto"
    """The kind of average. "auto" is BEMA with its correction measured: see docs/methods.md."""
    decay: float | None = None
    """A constant decay such as 0.999: β is 1 − decay in every update, in place of its schedule."""
    gamma: float = 17
    """The power average weighs step τ by τ^γ, so a larger γ averages over fewer steps."""

    def __post_init__(self) -> None:
        if str(self.update_freq) == "auto":
            raise InputError(
                'Only a callback, which knows the length of the run, takes update_freq="auto". '
                "Here give about 2.5·√steps."
            )
        if self.method not in tuple(METHODS):
            raise InputError(f"method is one of {tuple(METHODS)}, not {self.method!r}.")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name != "method" and not (field.name == "decay" and value is None):
                object.__setattr__(
                    self, field.name, _checked_number(field.name, value, field.type is int)
                )
        if self.update_freq < 1:
            raise InputError("update_freq must be at least 1, not 0.")
        if self.min_ema_multiplier > 1:
            raise InputError(
                f"min_ema_multiplier is a floor under β and cannot exceed 1, "
                f"but it is {self.min_ema_multiplier}."
            )
        if self.decay is not None:
            if self.decay >= 1:
                raise InputError(
                    f"decay must be below 1 for the average to move, not {self.decay}."
                )
            refuse_schedule_beside_decay(self.given())
        self._check_first_update()
        for kind in METHODS[self.method]:
            kind(self).check()

    def uses(self, setting: str) -> bool:
        """Whether the setting has an effect under this `method`."""
        return any(setting not in kind.unused_settings for kind in METHODS[self.method])

    def given(self) -> set[str]:
        """The names of the settings that the caller chose.

        A copy that `replace` or a saved state made was passed every setting. There, only the
        settings that differ from their defaults count.
        """
        names = {field.name for field in fields(self)}
        changed = {name for name in names if getattr(self, name) != getattr(BEMAConfig, name)}
        is_copy = arguments_of(self) >= names - {"gamma"}  # `as_json` may leave γ out
        return changed if is_copy else changed | (names & arguments_of(self))

    def _check_first_update(self) -> None:
        """Both schedules only fall, so the first update is the worst case."""
        first = self.update_after + self.update_freq
        clock = self._clock(first)
        beta_exceeds_1 = clock < 1 and self.ema_power > 0 and self.decay is None
        if beta_exceeds_1 or (clock == 0 and self.bias_power > 0):
            raise InputError(
                f"lag + multiplier·t is {clock:g} at the first update (t = {first}), so "
                f"{'β would exceed 1' if beta_exceeds_1 else 'α would be infinite'}. "
                f"Raise lag or multiplier until it is at least 1."
            )

    def as_json(self) -> dict[str, Any]:
        """The settings to store. γ is among them only where a power average is kept."""
        return {k: v for k, v in asdict(self).items() if k != "gamma" or self.uses(k)}

    def beta(self, step: int) -> float:
        """The weight of θ in an update after `step` applied steps."""
        if self.decay is not None:
            return 1 - self.decay
        return max(math.pow(self._clock(step), -self.ema_power), self.min_ema_multiplier)

    def alpha(self, step: int) -> float:
        """The weight of θ − θ₀ in a read after `step` applied steps."""
        return math.pow(self._clock(step), -self.bias_power)

    def _clock(self, step: int) -> float:
        return self.lag + self.multiplier * step


def _checked_number(name: str, value: object, whole: bool) -> float:
    """`value` as a plain int or float, so that NumPy's numbers can be stored as JSON too."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    number = float(value)
    if number < 0:
        hint = ""
        if name == "bias_power":
            hint = ' 0 is the strongest correction; for none, read the weights as "ema".'
        raise InputError(f"{name} cannot be negative, but it is {value}.{hint}")
    if whole and not number.is_integer():
        raise InputError(f"{name} counts steps and must be a whole number, not {value}.")
    return int(number) if whole else number


def suited_update_freq(steps: int) -> int:
    """An `update_freq` for a run of `steps`: at least four updates, and at most TRL's 400 apart.

    Under the default schedules the EMA's lag depends on √steps / update_freq: see docs/methods.md.
    The factor was fitted to a short full fine-tune.
    """
    suited = min(round(2.5 * math.sqrt(max(steps, 0))), steps // 4, BEMAConfig.update_freq)
    return max(1, suited)
