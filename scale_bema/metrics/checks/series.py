"""The `data` of a check, and the functions over its series. Ranges mean what NeMo-RL's do."""

import difflib
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from scale_bema.errors import InputError


class NotANumber(Exception):
    """A check met NaN, and so fails, whatever it would have compared it with."""


class Series:
    def __init__(self, tag: str, points: Mapping[int, float]) -> None:
        self.tag = tag
        self._points = dict(sorted(points.items()))

    def __len__(self) -> int:
        return len(self._points)

    def __contains__(self, step: Any) -> bool:
        try:
            return int(str(step)) in self._points
        except ValueError:
            raise InputError(f"{step!r:.40} is not a step number.") from None

    def __getitem__(self, step: Any) -> float:
        try:
            value = self._points[number := int(str(step))]
        except (ValueError, KeyError):
            raise InputError(f"{self.tag!r} has no step {step!r}: {self._extent()}.") from None
        return self._reject_nan({number: value})[0]

    def values(self) -> list[float]:
        if not self._points:
            raise InputError(f"{self.tag!r} has no steps.")
        return self._reject_nan(self._points)

    def between(self, start: Any, end: Any) -> list[float]:
        """`end` is exclusive. An end of 0 is just past the last step, and -1 is the last step."""
        if type(start) is not int or type(end) is not int:
            raise InputError("range_start and range_end are whole step numbers.")
        past_last = max(self._points, default=0) + 1
        first = start + past_last if start < 0 else start
        stop = end + past_last if end <= 0 else end
        chosen = {step: value for step, value in self._points.items() if first <= step < stop}
        if not chosen:
            raise InputError(
                f"{self.tag!r} has no step from {first} to before {stop}: {self._extent()}."
            )
        return self._reject_nan(chosen)

    def _reject_nan(self, points: Mapping[int, float]) -> list[float]:
        for step, value in points.items():
            if math.isnan(value):
                raise NotANumber(f"{self.tag!r} is NaN at step {step}.")
        return list(points.values())

    def _extent(self) -> str:
        if not self._points:
            return "it is empty"
        return f"it has {len(self):,} from {min(self._points)} to {max(self._points)}"


class Data:
    def __init__(self, tags: Mapping[str, Series | float]) -> None:
        self._tags = tags

    def __contains__(self, tag: Any) -> bool:
        return tag in self._tags

    def __getitem__(self, tag: Any) -> Series | float:
        if not isinstance(tag, str):
            raise InputError('A tag is written in quotes: data["train/loss"].')
        if tag in self._tags:
            return self._tags[tag]
        near = difflib.get_close_matches(tag, self._tags, n=3)
        near += [other for other in self._tags if tag.lower() in other.lower()]
        if near:
            hint = f"Did you mean {' or '.join(map(repr, list(dict.fromkeys(near))[:3]))}?"
        else:
            hint = f"The file has {len(self._tags):,}, such as {sorted(self._tags)[:5]}."
        raise InputError(f"There is no tag {tag!r}. {hint}")


def as_number(value: Any) -> float:
    if isinstance(value, Series):
        raise InputError(
            f'{value.tag!r} is a whole series. Pick a step, as in ["20"], or take its min, max, '
            "mean or median."
        )
    if not isinstance(value, int | float):
        raise InputError("A number is needed where the expression has something else.")
    return float(value)


def mean(series: Any, range_start: int = 1, range_end: int = 0, ignore_top_p: float = 0) -> float:
    """`ignore_top_p` is the share of highest values to leave out, rounded up. One always stays."""
    if not 0 <= as_number(ignore_top_p) <= 1:
        raise InputError(f"ignore_top_p is a share from 0 to 1, not {ignore_top_p}.")
    values = sorted(_as_series(series).between(range_start, range_end))
    # An exact mean: that of a constant series is the constant, and `== 1e-6` holds.
    return statistics.mean(values[: max(1, int(len(values) * (1 - ignore_top_p)))])


def median(series: Any, range_start: int = 1, range_end: int = 0) -> float:
    return statistics.median(_as_series(series).between(range_start, range_end))


def ratio_above(series: Any, threshold: float) -> float:
    """The share of values that are at or above `threshold`."""
    values, limit = _as_series(series).values(), as_number(threshold)
    return sum(value >= limit for value in values) / len(values)


def all_finite(series: Any) -> bool:
    return all(map(math.isfinite, _as_series(series).values()))


def _as_series(value: Any) -> Series:
    if not isinstance(value, Series):
        raise InputError('A series is needed, such as data["train/loss"].')
    return value


def _series_or_numbers(first: Any, *others: Any) -> list[float]:
    return [as_number(item) for item in (first, *others)] if others else _as_series(first).values()


FUNCTIONS: dict[str, Callable[..., float]] = {
    "min": lambda first, *others: min(_series_or_numbers(first, *others)),
    "max": lambda first, *others: max(_series_or_numbers(first, *others)),
    "mean": mean,
    "median": median,
    "ratio_above": ratio_above,
    "all_finite": all_finite,
    "abs": lambda number: abs(as_number(number)),
    "len": lambda series: len(_as_series(series)),
}
