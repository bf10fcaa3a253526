"""A line of metrics for the terminal, now and then."""

from collections.abc import Callable, Mapping

from scale_bema.provenance.changes import printable


class ConsoleSink:
    def __init__(self, every: int, echo: Callable[[str], None]) -> None:
        self._every = every
        self._echo = echo
        self._started = False

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        evaluated = any(tag.startswith("eval/") for tag in values)
        if self._started and step % self._every and not evaluated:
            return
        self._started = True
        cells = (f"{tag.removeprefix('train/')} {_short(value)}" for tag, value in values.items())
        self._echo(printable(" | ".join([f"step {step}", *cells])))

    def flush(self) -> None:
        """`echo` does its own buffering."""

    def close(self) -> None:
        """There is nothing to release."""


def _short(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
