"""A row of the user's data, and where it came from."""

import reprlib
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from scale_bema.errors import InputError
from scale_bema.text import first_few

# About four million tokens.
MAX_ROW_CHARACTERS = 16_000_000


class Row(NamedTuple):
    where: str
    """The start of any message about it, such as `train.jsonl, line 12`."""

    values: dict[str, Any]


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Split it into several rows."
    )


def date_text(time: datetime) -> str:
    """The likeliest spelling of a text that Arrow took for a time."""
    return time.isoformat().removesuffix("T00:00:00")


def normalize_key(key: str) -> str:
    """A key without what people vary when they type it: case, spacing and word separators."""
    return "".join(key.casefold().replace("_", " ").replace("-", " ").split())


def show(value: object) -> str:
    """A user's value for a message: short, and with control characters escaped."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 60, 2
    return shortener.repr(value)


def show_keys(keys: Iterable[str]) -> str:
    return first_few(map(show, keys), 20) or "none"
