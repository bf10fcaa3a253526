"""The averages of one run: when each is due, and which weights can be read from them."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, Literal

from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import LIVE, Blend, Move, Rule
from scale_bema.errors import InputError

Weights = Literal["bema", "ema", "live", "ouema", "dema"]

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

    def why_live(self, config: BEMAConfig) -> str:
        origin = max(self.step, config.update_after) if self.origin is None else self.origin
        return (
            f"BEMA has made no update yet, so these are the live weights: this is step "
            f"{self.step}, and with update_freq={config.update_freq} and "
            f"update_after={config.update_after} the first comes at step "
            f"{origin + config.update_freq}. Lower update_freq for a run this short."
        )


@dataclass(frozen=True)
class Choice:
    """One of the models that a run holds."""

    weights: Weights = "bema"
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
    def of(cls, weights: "Weights | Choice", average: str | None, alpha: float | None) -> "Choice":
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

    @property
    def configs(self) -> dict[str | None, BEMAConfig]:
        return dict([(None, self.main), *self.extra.items()])

    @property
    def kept(self) -> list[str]:
        """The names of the state's tensors. Each takes 4 bytes for each local element."""
        return list(dict.fromkeys(kept for name in self.configs for kept in self.rule(name).kept))

    def rule(self, name: str | None) -> Rule:
        if name is None:
            return Rule(self.main)
        if name not in self.extra:
            known = ", ".join(self.extra) or "none"
            raise InputError(f"This run has no average named {name!r}. Its extra ones: {known}.")
        return Rule(self.extra[name], f"{name}.")

    def due(self, progress: Progress) -> list[Move]:
        """What the step just counted calls for."""
        if progress.origin is None:
            return []
        return [
            move
            for name, config in self.configs.items()
            if (progress.step - progress.origin) % config.update_freq == 0
            for move in self.rule(name).moves(progress.step)
        ]

    def blend(self, choice: Choice, progress: Progress) -> Blend:
        """How to read `choice`. Before its average's first update, that is `LIVE`."""
        rule = self.rule(choice.average)
        method = rule.config.method
        offered = dict.fromkeys(["bema", method, *(["ema"] if method != "ouema" else []), "live"])
        if not isinstance(choice.weights, str) or choice.weights not in offered:
            raise InputError(
                f"With method {method!r}, the weights to read are one of "
                f"{', '.join(map(repr, offered))}, not {choice.weights!r}."
            )
        if choice.alpha is not None and method != "bema":
            raise InputError(f'Only method "bema" takes an alpha when it is read, not {method!r}.')
        if choice.weights == "live" or not progress.has_updated(rule.config):
            return LIVE
        if choice.weights == "ema" or choice.alpha is not None:
            return rule.ema(choice.alpha or 0.0)
        return rule.result(progress.step)

    def record(self, choice: Choice, progress: Progress) -> dict[str, Any]:
        """What an export says of itself."""
        blend, config = self.blend(choice, progress), self.rule(choice.average).config
        weights = config.method if choice.weights == "bema" else choice.weights
        record: dict[str, Any] = {"weights": weights, "step": progress.step}
        if blend == LIVE:
            record["weights"] = "live"
        elif weights == "bema":
            record["alpha"] = blend.alpha
        return record | {"average": choice.average, "bema": asdict(config)}

    def changes_since(self, earlier: "AverageSet") -> list[str]:
        if earlier.extra.keys() != self.extra.keys():
            return [f"extra was {sorted(earlier.extra)} and is now {sorted(self.extra)}"]
        return [
            f"{f'extra.{name}.' if name else ''}{setting} was {value} and is now {now}"
            for name, config in earlier.configs.items()
            for setting, value in asdict(config).items()
            if value != (now := getattr(self.configs[name], setting))
        ]
