"""A line of metrics for the terminal, now and then."""

from collections.abc import Callable, Mapping

from scale_bema.metrics.sinks import Sink
from scale_bema.text import printable

WIDTH = 100

# A unit says what these are in less room than their tags do.
_UNITS = {
    "perf/tokens_per_second": "{:,.0f} tok/s",
    "perf/peak_memory_gib": "{:.1f} GiB",
    "perf/mfu": "MFU {:.0%}",
}
# Of little use while watching a run. The other sinks have them.
_HIDDEN_TAGS = ("bema/alpha", "bema/beta", "bema/seconds", "perf/tflops_per_rank")


class ConsoleSink(Sink):
    def __init__(self, every: int, echo: Callable[[str], None]) -> None:
        self._every = every
        self._echo = echo
        self._started = False

    def write(self, step: int, values: Mapping[str, float], wall_time: float) -> None:
        evaluated = any(tag.startswith("eval/") for tag in values)
        if self._started and step % self._every and not evaluated:
            return
        self._started = True
        lines: list[str] = []
        for cell in (_cell(tag, value) for tag, value in values.items() if tag not in _HIDDEN_TAGS):
            if not lines or len(f"{lines[-1]} | {cell}") > WIDTH:
                lines.append(f"step {step}")
            lines[-1] += f" | {cell}"
        for line in lines:
            self._echo(line)


def _cell(tag: str, value: float) -> str:
    if tag in _UNITS:
        return _UNITS[tag].format(value)
    number = f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    return printable(f"{tag.removeprefix('train/')} {number}")
