"""Users' text, made safe and short enough for a message."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """`text` with line breaks and terminal escapes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(names: Iterable[str], count: int = 10) -> str:
    """The first `count` names and the number of others, as in "a, b and 7 more"."""
    listed = [printable(name) for name in names]
    rest = len(listed) - count
    return ", ".join(listed[:count]) + (f" and {rest:,} more" if rest > 0 else "")
