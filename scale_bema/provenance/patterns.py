"""What our own secret rules have in common.

They read a file in lower case, and each starts with a literal, which `re` finds many times faster
than a choice of words. Repeats are bounded or possessive, so time grows linearly with a line.
"""

from typing import Literal, NamedTuple

Syntax = Literal["code", "settings", "env"]
"""A bare word is a variable in code, and a value in settings (YAML, shell) and in env files."""

QUOTE = r"""\\?["']"""  # Escaped in a notebook's cells, and in JSON on a command line.
RANDOM = r"(?P<value>[\w+/][\w+/~%.-]{11,4000}+=*+)"


class Span(NamedTuple):
    start: int
    end: int
    rule: str
