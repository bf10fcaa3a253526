"""Text for messages: users' own made safe and short, and figures."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """`text` with line breaks and terminal escapes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(names: Iterable[str], count: int = 10) -> str:
    """The first `count` names and the number of others, as in "a, b and 7 more"."""
    listed = [printable(name) for name in names]
    rest = len(listed) - count
    return ", ".join(listed[:count]) + (f" and {rest:,} more" if rest > 0 else "")


def shortened(text: str, length: int) -> str:
    """Keeps the end too, where long names and paths often differ."""
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-length // 2 :]}"


def shortened_apart(texts: Sequence[str], length: int) -> list[str]:
    """Like `shortened`, but what all of the texts begin or end with goes first."""
    if max(map(len, texts)) > length:
        context = length // 4
        if (head := _common_length(texts) - context) > 1:
            texts = [f"…{text[head:]}" for text in texts]
        if (tail := _common_length([text[::-1] for text in texts]) - context) > 1:
            texts = [f"{text[:-tail]}…" for text in texts]
    return [shortened(text, length) for text in texts]


def _common_length(texts: Sequence[str]) -> int:
    differing = (n for n, chars in enumerate(zip(*texts, strict=False)) if len(set(chars)) > 1)
    return next(differing, min(map(len, texts)))


def against(value: float, other: float) -> str:
    """Two figures with enough digits to tell them apart, as in "0.7741 against 0.7850"."""
    digits = next((n for n in range(4, 10) if f"{value:.{n}f}" != f"{other:.{n}f}"), 4)
    return f"{value:.{digits}f} against {other:.{digits}f}"


def weights_label(weights: str) -> str:
    """Methods whose names are acronyms are written in capitals."""
    return weights.upper() if weights.endswith("ema") else weights
