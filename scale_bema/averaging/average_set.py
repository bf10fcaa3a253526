"""The averages of one run: when each is due, and which weights can be read from them."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

from scale_bema.averaging.blend import LIVE, Blend, Update
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import METHODS, Method
from scale_bema.errors import InputError

MAX_AVERAGES = 32


@dataclass
class Progress:
    """How far the averages have come. The same on every rank."""

    step: int = 0
    """t, the number of applied optimizer steps."""
    origin: int | None = None
    """The step at which θ₀ was taken, once it has been."""

    def has_updated(self, config: BEMAConfig) -> bool:
        return self.origin is not None and self.step - self.origin >= config.update_freq

    def no_update_warning(self, config: BEMAConfig) -> str:
        origin = max(self.step, config.update_after) if self.origin is None else self.origin
        return (
            f"BEMA has made no update yet, so these are the live weights: this is step "
            f"{self.step}, and with update_freq={config.update_freq} and "
            f"update_after={config.update_after} the first comes at step "
            f"{origin + config.update_freq}. Lower update_freq for a run this short."
        )


@dataclass(frozen=True)
class Choice:
    """Which of the weights that a run holds to swap in or export."""

    weights: str = "bema"
    """The "live" weights, the plain "ema", or "bema": the average as its method defines it."""
    average: str | None = None
    """The name of an extra average. None is the main one."""
    alpha: float | None = None
    """An α in place of the schedule's."""

    def __post_init__(self) -> None:
        if self.alpha is None:
            return
        if isinstance(self.alpha, bool) or not isinstance(self.alpha, Real):
            raise InputError(f"alpha must be a number, not {self.alpha!r}.")
        if not math.isfinite(self.alpha):
            raise InputError(f"alpha must be finite, not {self.alpha}.")
        if self.weights != "bema":
            raise InputError(f'alpha goes with the "bema" weights, not with {self.weights!r}.')
        object.__setattr__(self, "alpha", float(self.alpha))

    @classmethod
    def of(cls, weights: "str | Choice", average: str | None, alpha: float | None) -> "Choice":
        if not isinstance(weights, Choice):
            return cls(weights, average, alpha)
        if average is not None or alpha is not None:
            raise InputError("What `tune` chose already names its average and its alpha.")
        return weights


@dataclass(frozen=True)
class AverageSet:
    """A main average and any extra ones, by name. They share t and θ₀."""

    main: BEMAConfig
    extra: Mapping[str, BEMAConfig] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.extra, Mapping) or not all(
            isinstance(config, BEMAConfig) for config in self.extra.values()
        ):
            raise InputError('`extra` maps names to settings: {"slow": BEMAConfig(...)}.')
        if len(self.extra) >= MAX_AVERAGES:
            raise InputError(f"A run has at most {MAX_AVERAGES} averages, the main one included.")
        for name, config in self.extra.items():
            if not (isinstance(name, str) and re.fullmatch(r"[\w-]{1,32}", name, re.ASCII)):
                raise InputError(
                    f"An average's name is 1 to 32 letters, digits, _ or -, unlike {name!r}."
                )
            if config.update_after != self.main.update_after:
                raise InputError(
                    f"The averages share θ₀, so {name} needs the main one's update_after of "
                    f"{self.main.update_after}, not {config.update_after}."
                )
        object.__setattr__(self, "extra", dict(self.extra))

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> "AverageSet":
        """The settings that an extra average leaves out are the main one's."""
        main = {name: value for name, value in settings.items() if name != "extra"}
        config, extra = BEMAConfig(**main), {}
        for name, own in settings.get("extra", {}).items():
            try:
                extra[name] = BEMAConfig(**main | own)
            except InputError as error:
                raise InputError(f"In the average {name}: {error}") from None
        return cls(config, extra)

    def as_json(self) -> dict[str, Any]:
        return asdict(self.main) | {"extra": {k: asdict(v) for k, v in self.extra.items()}}

    @cached_property
    def methods(self) -> dict[str | None, Method]:
        """Each average by its name, which is None for the main one."""
        configs = [(None, self.main), *self.extra.items()]
        return {name: METHODS[config.method](config, name) for name, config in configs}

    @property
    def state_names(self) -> list[str]:
        """The tensors of the state. Each takes 4 bytes for each local element."""
        return [*dict.fromkeys(n for method in self.methods.values() for n in method.state_names())]

    def method(self, choice: Choice) -> Method:
        """The average that `choice` reads."""
        if choice.average not in self.methods:
            raise InputError(
                f"This run has no average named {choice.average!r}. Its extra ones: "
                f"{', '.join(self.extra) or 'none'}."
            )
        return self.methods[choice.average]

    def due(self, progress: Progress) -> list[Update]:
        """The updates that are due at this step."""
        if progress.origin is None:
            return []
        return [
            update
            for method in self.methods.values()
            if (progress.step - progress.origin) % method.config.update_freq == 0
            for update in method.updates(progress.step)
        ]

    def blend(self, choice: Choice, progress: Progress) -> Blend:
        """How to read `choice`. Before its average's first update, that is `LIVE`."""
        method = self.method(choice)
        first = method.config.update_after + method.config.update_freq
        reads = method.reads(max(first, progress.step))
        offered = {"bema": reads[method.name], **reads, "live": LIVE}
        if choice.weights not in tuple(offered):
            raise InputError(
                f"With method {method.name!r}, the weights to read are one of "
                f"{', '.join(map(repr, offered))}, not {choice.weights!r}."
            )
        if choice.alpha is not None and method.name != "bema":
            raise InputError(
                f'Only method "bema" takes an alpha when it is read, not {method.name!r}.'
            )
        blend = offered[choice.weights] if progress.has_updated(method.config) else LIVE
        if choice.alpha is None or blend == LIVE:
            return blend
        return blend._replace(alpha=choice.alpha)

    def changes_since(self, earlier: "AverageSet") -> list[str]:
        if earlier.extra.keys() != self.extra.keys():
            return [f"extra was {sorted(earlier.extra)} and is now {sorted(self.extra)}"]
        return [
            f"{f'extra.{name}.' if name else ''}{setting} was {value} and is now {now}"
            for name, method in earlier.methods.items()
            for setting, value in asdict(method.config).items()
            if value != (now := getattr(self.methods[name].config, setting))
        ]
