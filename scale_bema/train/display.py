"""What a person sees of a run. Only rank 0 prints."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Self

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from scale_bema.hook.console import Advance, heartbeat
from scale_bema.parallel import ranks
from scale_bema.text import weights_label

_TITLES = {"loss": "Held-out loss per response token", "exact_match": "Share of exact answers"}


class Display:
    """Lines of text, and progress: as bars on a terminal, and as more lines in a log."""

    def __init__(self) -> None:
        self._console = Console(quiet=ranks.rank() != 0, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            console=self._console,
            transient=True,
            disable=self._console.quiet or not self._console.is_terminal,
        )

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *details: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, name: str, total: float) -> Iterator[Advance]:
        if self._progress.disable:
            with heartbeat(name, total) as advance:
                yield advance
            return
        task = self._progress.add_task(name, total=total)
        try:
            yield partial(self._progress.advance, task)
        finally:
            self._progress.remove_task(task)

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
