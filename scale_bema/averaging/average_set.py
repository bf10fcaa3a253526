"""The averages of one run, how far they have come, and which weights can be read from them.

A `Choice` names some weights, such as "the EMA of the average slow". `AverageSet.blend` turns that
name into the `Blend` that computes them.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

from scale_bema.averaging.blend import LIVE, THETA0, Blend, mixed
from scale_bema.averaging.config import SCHEDULE_OF_BETA, BEMAConfig
from scale_bema.averaging.methods import EMA, METHODS, Clock, Method, Power
from scale_bema.errors import InputError

MAX_AVERAGES = 32
ADAPTER_GAMMA = 3
"""γ of a PEFT adapter's second power average. An adapter gains from a wider window than a whole
model does, and its state is tiny."""


_DESCRIPTIONS = {
    "live": "the live weights",
    "power": "the power average",
    "standard": "standard BEMA",
}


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
        """`alpha` and `shrink`, where they are set."""
        given = {"alpha": self.alpha, "shrink": self.shrink}
        return {name: value for name, value in given.items() if value is not None}

    def __str__(self) -> str:
        if self.mix:
            terms = " ".join(_format_term(name, weight) for name, weight in self.mix)
            return f"the mix {terms.removeprefix('+ ')}"
        words = _DESCRIPTIONS.get(self.weights, f"the {self.weights.upper()}")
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
        """From the arguments of `BEMA.swapped`, whose `weights` may be a result of `tune`."""
        if not isinstance(weights, Choice):
            return cls(weights, **details)
        if any(value is not None for value in details.values()):
            raise InputError("What `tune` chose already names its average, alpha and shrink.")
        return weights


class Fit(NamedTuple):
    """What `tune` chose. It applies only until the next optimizer step."""

    step: int
    choice: Choice


@dataclass
class Progress:
    """How far the averages have come. The same on every rank."""

    step: int = 0
    """t, the number of applied optimizer steps."""
    origins: Mapping[str, int] = field(default_factory=dict)
    """The step at which each average started, by its key. An average that is added at a resume
    starts later than the others."""
    fit: Fit | None = None
    run: str | None = None
    """A random id of the run, by which a resumed job recognises its own exports."""

    @property
    def origin(self) -> int | None:
        """The step at which θ₀ was taken, once it has been."""
        return min(self.origins.values(), default=None)


@dataclass(frozen=True)
class AverageSet:
    """The averages of a main method, and any extra ones by name. They share t and θ₀."""

    main: BEMAConfig
    extra: Mapping[str, BEMAConfig] = field(default_factory=dict)
    for_adapter: bool = False
    """Whether a PEFT adapter is trained, for which "auto" keeps one more power average."""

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
        single = {
            name: _without_auto(config, has_gamma="gamma" in config.given())
            for name, config in self.extra.items()
        }
        object.__setattr__(self, "extra", single)

    @classmethod
    def from_json(cls, settings: Mapping[str, Any], *, for_adapter: bool = False) -> "AverageSet":
        """An extra average inherits from the main one the settings that it leaves out."""
        main = {name: value for name, value in settings.items() if name != "extra"}
        config, extra = BEMAConfig(**main), {}
        for name, own in settings.get("extra", {}).items():
            replaced = SCHEDULE_OF_BETA if own.get("decay") is not None else ()
            inherited = {key: value for key, value in main.items() if key not in replaced}
            try:
                extra[name] = _without_auto(BEMAConfig(**inherited | own), has_gamma="gamma" in own)
            except InputError as error:
                raise InputError(f"In the average {name}: {error}") from None
        return cls(config, extra, for_adapter)

    def as_json(self) -> dict[str, Any]:
        extra = {name: config.as_json() for name, config in self.extra.items()}
        return self.main.as_json() | {"extra": extra}

    @cached_property
    def methods(self) -> list[Method]:
        """The main method's averages, then the extra ones."""
        methods = [
            kind(config, name)
            for name, config in [(None, self.main), *self.extra.items()]
            for kind in METHODS[config.method]
        ]
        if self.for_adapter and self.main.method == "auto":
            # No extra average can have a name with "=".
            methods.append(Power(replace(self.main, gamma=ADAPTER_GAMMA), f"gamma={ADAPTER_GAMMA}"))
        return methods

    @property
    def state_names(self) -> list[str]:
        """The tensors of the state. Each takes 4 bytes for each local element."""
        return _state_names(self.methods)

    def started(self, progress: Progress) -> list[str]:
        """The `state_names` whose averages have started. The others are only allocated."""
        return _state_names(method for method in self.methods if method.key in progress.origins)

    def start(self, progress: Progress) -> list[str]:
        """From `update_after` on, note in `progress` that the waiting averages start at this step.

        Returns the names of the tensors that the caller must set to θ.
        """
        if len(progress.origins) == len(self.methods) or progress.step < self.main.update_after:
            return []
        before = self.started(progress)
        progress.origins = {m.key: progress.origins.get(m.key, progress.step) for m in self.methods}
        return [name for name in self.state_names if name not in before]

    def ingredients(self, progress: Progress) -> dict[str, Blend]:
        """What a mix is made of: each average that has been updated, θ, and θ₀ if it is kept."""
        has_theta0 = THETA0 in self.started(progress)
        averages = dict(
            method.ingredient(clock, has_theta0=self._began_at_theta0(clock, progress))
            for method in self.methods
            if (clock := method.clock(progress))
        )
        initial = {"initial": Blend(THETA0)} if averages and has_theta0 else {}
        return averages | {"live": LIVE} | initial

    def _began_at_theta0(self, clock: Clock, progress: Progress) -> bool:
        """False for an average that was added at a resume, and began at that step's weights."""
        keepers = (method.key for method in self.methods if THETA0 in method.state_names())
        taken = (progress.origins[key] for key in keepers if key in progress.origins)
        return clock.origin == min(taken, default=None)

    def resolve(self, choice: Choice, progress: Progress) -> Choice:
        """`choice` with "bema" replaced by the weights that it means at this step."""
        if choice == Choice() and progress.fit and progress.fit.step == progress.step:
            return progress.fit.choice
        if choice.mix or choice == Choice("live"):
            return choice
        own = self.method(choice).readable_weights[0]
        return replace(choice, weights=own) if choice.weights == "bema" else choice

    def blend(self, choice: Choice, progress: Progress) -> Blend:
        """How to read `choice`. Before its average's first update, that is `LIVE`."""
        choice = self.resolve(choice, progress)
        if choice.mix:
            ingredients = self.ingredients(progress)
            if missing := dict(choice.mix).keys() - ingredients.keys():
                raise InputError(f"This run has no {min(missing)!r} weights for {choice}.")
            return mixed({ingredients[name]: weight for name, weight in choice.mix})
        method = self.method(choice)
        if choice.weights == "live" or not (clock := method.clock(progress)):
            return LIVE
        return method.read(choice.weights, clock, *choice.values.values())

    def without_extrapolation(self, blend: Blend, progress: Progress) -> Blend:
        """`blend` with no negative share of any step, which could make a variance negative."""
        wanted = blend.shares()
        shares = {name: max(share, 0.0) for name, share in wanted.items()}
        # The EMAs still hold some θ₀, so θ₀ itself may have a negative share up to that amount.
        inside_emas = sum(
            shares[method.key] * method.share_of_theta0(clock)
            for method in self.methods
            if isinstance(method, EMA) and method.key in shares
            if (clock := method.clock(progress)) and self._began_at_theta0(clock, progress)
        )
        shares[THETA0] = max(wanted[THETA0], -inside_emas)
        total = sum(shares.values())
        return Blend.of({name: share / total for name, share in shares.items()})

    def method(self, choice: Choice) -> Method:
        """The average that `choice` reads. Raises if this run has none that it fits."""
        named = [method for method in self.methods if method.average == choice.average]
        if not named:
            raise InputError(
                f"This run has no average named {choice.average!r}. Its extra ones: "
                f"{', '.join(self.extra) or 'none'}."
            )
        offered = [
            "bema",
            *(weights for method in named for weights in method.readable_weights),
            "live",
        ]
        if choice.weights not in offered:
            raise InputError(
                f"With method {named[0].config.method!r}, the weights to read are one of "
                f"{', '.join(map(repr, offered))}, not {choice.weights!r}."
            )
        if not choice.values:
            return next(
                (method for method in named if choice.weights in method.readable_weights), named[0]
            )
        for method in named:
            argument, own_weights = method.read_argument, method.readable_weights[0]
            if [*choice.values] == [argument] and choice.weights in ("bema", own_weights):
                if THETA0 not in self.state_names:
                    raise InputError(
                        f'{argument} needs θ₀, which method "{self.main.method}" does not keep.'
                    )
                return method
        raise InputError(
            f"With method {named[0].config.method!r}, the {choice.weights!r} weights do not take "
            f"{' and '.join(choice.values)}. Standard BEMA takes alpha, and a power average shrink."
        )

    def no_update_warning(self, choice: Choice, progress: Progress) -> str:
        """Says why `choice` is still the live weights, and when that changes."""
        method = self.method(choice)
        config, origin = method.config, progress.origins.get(method.key)
        if origin is None and progress.origins and not choice.average:
            return (
                "The loaded state has no power average, so these are the live weights until the "
                'next step starts one. Its standard BEMA can be read as "standard".'
            )
        origin = max(progress.step, config.update_after) if origin is None else origin
        start = (
            f"The average has made no update yet, so these are the live weights: this is step "
            f"{progress.step}"
        )
        if "update_freq" in method.unused_settings:
            return f"{start}, and the first comes at step {origin + 1}."
        return (
            f"{start}, and with update_freq={config.update_freq} and "
            f"update_after={config.update_after} the first comes at step "
            f"{origin + config.update_freq}. Lower update_freq for a run this short."
        )

    def changes_since(self, earlier: "AverageSet") -> list[str]:
        """Describes each change of settings that rules out resuming from `earlier`'s state."""
        if not earlier.extra.keys() <= self.extra.keys():
            return [f"extra was {sorted(earlier.extra)} and is now {sorted(self.extra)}"]
        pairs = [("", earlier.main, self.main)]
        pairs += [
            (f"extra.{name}.", then, self.extra[name]) for name, then in earlier.extra.items()
        ]
        return [
            f"{prefix}{setting} was {value} and is now {getattr(now, setting)}"
            for prefix, before, now in pairs
            for setting, value in asdict(before).items()
            if value != getattr(now, setting) and _must_match(setting, before, now)
        ]


def _format_term(ingredient: str, weight: float) -> str:
    """As in "+ 0.20·wide", or for an extra average's "− 0.05·wide[slow]"."""
    average, _, kind = ingredient.rpartition(".")
    return f"{'−' if weight < 0 else '+'} {abs(weight):.2f}·{kind}{average and f'[{average}]'}"


def _must_match(setting: str, before: BEMAConfig, now: BEMAConfig) -> bool:
    if setting == "method":  # "auto" keeps the state of "bema", and starts what that lacks
        return {before.method, now.method} != {"auto", "bema"}
    return before.uses(setting) and now.uses(setting)


def _without_auto(config: BEMAConfig, *, has_gamma: bool) -> BEMAConfig:
    """An extra average is a single one: "auto" means a power average if γ is set, else BEMA."""
    if config.method != "auto":
        return config
    return replace(config, method="power" if has_gamma else "bema")


def _state_names(methods: Iterable[Method]) -> list[str]:
    return [*dict.fromkeys(name for method in methods for name in method.state_names())]
