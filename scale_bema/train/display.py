"""What a person sees of a run. Only rank 0 prints."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

from scale_bema.hook.console import Advance, heartbeat
from scale_bema.parallel import ranks
from scale_bema.text import weights_label

_TITLES = {"loss": "Held-out loss per response token", "exact_match": "Share of exact answers"}


class Display:
    """Lines of text, and progress: as bars on a terminal, and as more lines in a log."""

    def __init__(self) -> None:
        self._console = Console(quiet=ranks.rank() != 0, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            *Progress.get_default_columns(),
            "left, after",
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=math.inf,  # or steps of over 30 s would give no time left
        )

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, name: str, total: float) -> Iterator[Advance]:
        if self._console.quiet or not self._console.is_interactive:
            with heartbeat(name, total) as advance:
                yield advance
            return
        with nullcontext() if self._bars.tasks else self._bars:
            task = self._bars.add_task(name, total=total)
            try:
                yield partial(self._bars.advance, task)
            finally:
                self._bars.remove_task(task)

    def scores(
        self, by_step: Mapping[int, Mapping[str, float]], metric: str, examples: str
    ) -> None:
        """A row for each step and average. Names are "live", "bema", "slow/bema" and the like."""
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        for step, scores in by_step.items():
            for name, score in scores.items():
                average, _, kind = name.rpartition("/")
                rows[f"{step} {average}".strip()][weights_label(kind)] = f"{score:.4f}"
        headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
        table = Table("step", *headings)
        for label, row in rows.items():
            table.add_row(label, *(row.get(heading, "") for heading in headings))
        self.say(f"{_TITLES[metric]}, on {examples}:")
        self._console.print(table)
