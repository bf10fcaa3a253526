"""What the rules for secrets have in common."""

import re
from typing import Literal, NamedTuple

Syntax = Literal["code", "settings", "data"]
"""A bare word is a variable in code, and a value in settings. Data looks random by nature."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class Span(NamedTuple):
    start: int
    end: int
    rule: str


def words_of(name: str) -> str:
    """`hubToken2` and `HUB_TOKEN` both give "hub token"."""
    return " ".join(_WORD.findall(name)).lower()
