"""The averages of one run: when each is due, and which weights can be read from them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from scale_bema.averaging.blend import LIVE, THETA0, Blend, Update
from scale_bema.averaging.choice import Choice
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import METHODS
from scale_bema.averaging.methods.base import Clock, Method, Search
from scale_bema.errors import InputError

MAX_AVERAGES = 32


@dataclass
class Progress:
    """How far the averages have come. The same on every rank."""

    step: int = 0
    """t, the number of applied optimizer steps."""
    origin: int | None = None
    """The step at which θ₀ was taken, once it has been."""
    companion_origin: int | None = None
    """The step at which the companion started: later, if a run was resumed without its state."""


@dataclass(frozen=True)
class AverageSet:
    """A main average and any extra ones, by name. They share t and θ₀."""

    main: BEMAConfig
    extra: Mapping[str, BEMAConfig] = field(default_factory=dict)
    keep_power: bool = False
    """Keep a power average as the main one's companion. It is no part of a run's identity."""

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
    def from_json(cls, settings: Mapping[str, Any], *, keep_power: bool = False) -> "AverageSet":
        """The settings that an extra average leaves out are the main one's."""
        main = {name: value for name, value in settings.items() if name != "extra"}
        config, extra = BEMAConfig(**main), {}
        for name, own in settings.get("extra", {}).items():
            try:
                extra[name] = BEMAConfig(**main | own)
            except InputError as error:
                raise InputError(f"In the average {name}: {error}") from None
        return cls(config, extra, keep_power)

    def as_json(self) -> dict[str, Any]:
        extra = {name: config.as_json() for name, config in self.extra.items()}
        return self.main.as_json() | {"extra": extra}

    @cached_property
    def companion(self) -> Method | None:
        if not self.keep_power or self.main.method == "power":
            return None
        gamma, update_after = self.main.gamma, self.main.update_after
        return METHODS["power"](BEMAConfig(method="power", gamma=gamma, update_after=update_after))

    @cached_property
    def methods(self) -> list[Method]:
        """The main average, its companion if there is one, and the extra ones."""
        main, *extra = (
            METHODS[config.method](config, name)
            for name, config in [(None, self.main), *self.extra.items()]
        )
        return [main, *filter(None, [self.companion]), *extra]

    @property
    def state_names(self) -> list[str]:
        """The tensors of the state. Each takes 4 bytes for each local element."""
        return _state_names(self.methods)

    def started(self, progress: Progress) -> list[str]:
        """The tensors of the state that hold an average, and not just their allocation."""
        return _state_names(m for m in self.methods if self._origin(m, progress) is not None)

    def start(self, progress: Progress) -> list[str]:
        """Start what should start before the next step. Returns the tensors to set to θ."""
        waiting = progress.origin is None or (self.companion and progress.companion_origin is None)
        if not waiting or progress.step < self.main.update_after:
            return []
        before = self.started(progress)
        if progress.origin is None:
            progress.origin = progress.step
        if self.companion:
            progress.companion_origin = progress.step
        return [name for name in self.state_names if name not in before]

    def due(self, progress: Progress) -> list[Update]:
        """The updates that are due at this step."""
        updates = []
        for method in self.methods:
            clock = self.clock(method, progress)
            if clock and clock.updated == clock.step:
                before = clock.origin + method.last_update(clock.step - clock.origin - 1)
                updates += method.updates(clock._replace(updated=before))
        return updates

    def clock(self, method: Method, progress: Progress) -> Clock | None:
        """None before the average's first update."""
        origin = self._origin(method, progress)
        if origin is None or not (updated := method.last_update(progress.step - origin)):
            return None
        return Clock(progress.step, origin, origin + updated)

    def method(self, choice: Choice) -> Method:
        """The average that `choice` reads."""
        named = [method for method in self.methods if method.average == choice.average]
        if not named:
            raise InputError(
                f"This run has no average named {choice.average!r}. Its extra ones: "
                f"{', '.join(self.extra) or 'none'}."
            )
        return next((method for method in named if method.name == choice.weights), named[0])

    def search(self, method: Method) -> Search | None:
        """What tuning can vary in a read of `method`. That always takes θ₀."""
        return method.search if THETA0 in self.state_names else None

    def blend(self, choice: Choice, progress: Progress) -> Blend:
        """How to read `choice`. Before its average's first update, that is `LIVE`."""
        method = self.method(choice)
        self._check(choice, method)
        if choice.weights == "live" or not (clock := self.clock(method, progress)):
            return LIVE
        weights = method.name if choice.weights == "bema" else choice.weights
        return method.read(weights, clock, next(iter(choice.values.values()), None))

    def no_update_warning(self, choice: Choice, progress: Progress) -> str:
        method = self.method(choice)
        config, origin = method.config, self._origin(method, progress)
        origin = max(progress.step, config.update_after) if origin is None else origin
        start = (
            f"BEMA has made no update yet, so these are the live weights: this is step "
            f"{progress.step}"
        )
        if "update_freq" in method.ignores:
            return f"{start}, and the first comes at step {origin + 1}."
        return (
            f"{start}, and with update_freq={config.update_freq} and "
            f"update_after={config.update_after} the first comes at step "
            f"{origin + config.update_freq}. Lower update_freq for a run this short."
        )

    def changes_since(self, earlier: "AverageSet") -> list[str]:
        """The settings that differ in a way that keeps `earlier`'s state from being used."""
        if earlier.extra.keys() != self.extra.keys():
            return [f"extra was {sorted(earlier.extra)} and is now {sorted(self.extra)}"]
        pairs = [("", earlier.main, self.main)]
        pairs += [(f"extra.{name}.", earlier.extra[name], now) for name, now in self.extra.items()]
        return [
            f"{prefix}{setting} was {value} and is now {getattr(now, setting)}"
            for prefix, before, now in pairs
            for setting, value in vars(before).items()
            if value != getattr(now, setting) and setting not in METHODS[before.method].ignores
        ]

    def _origin(self, method: Method, progress: Progress) -> int | None:
        return progress.companion_origin if method is self.companion else progress.origin

    def _check(self, choice: Choice, method: Method) -> None:
        names = [other.name for other in self.methods if other.average == choice.average]
        offered = [*dict.fromkeys(["bema", *names, *method.also_offers, "live"])]
        if choice.weights not in offered:
            hint = " This state keeps no power average." if choice.weights == "power" else ""
            raise InputError(
                f"With method {method.name!r}, the weights to read are one of "
                f"{', '.join(map(repr, offered))}, not {choice.weights!r}.{hint}"
            )
        for name in choice.values:
            owner = next(m.name for m in METHODS.values() if m.search and m.search.name == name)
            if choice.weights not in ("bema", method.name):
                raise InputError(
                    f'{name} goes with the "{owner}" weights, not with {choice.weights!r}.'
                )
            if method.name != owner:
                raise InputError(
                    f'Only method "{owner}" takes {name} when it is read, not {method.name!r}.'
                )
            if not self.search(method):
                raise InputError(
                    f"{name} needs θ₀, which this run does not keep. A BEMA average does."
                )


def _state_names(methods: Iterable[Method]) -> list[str]:
    return [*dict.fromkeys(name for method in methods for name in method.state_names())]
