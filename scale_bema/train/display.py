"""What a person sees of a run. Only rank 0 prints."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from scale_bema.parallel import ranks
from scale_bema.text import weights_label

_TITLES = {"loss": "Held-out loss per response token", "exact_match": "Share of exact answers"}


class Display:
    """Lines of text, under a progress bar if the output is a terminal."""

    def __init__(self) -> None:
        self._console = Console(quiet=ranks.rank() != 0, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self._console,
            transient=True,
            disable=self._console.quiet or not self._console.is_terminal,
        )
        self._training = self._progress.add_task("Training")
        self._evaluating = self._progress.add_task("Evaluating", visible=False)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *details: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def trained(self, step: int, steps: int) -> None:
        self._progress.update(self._training, completed=step, total=steps)

    def evaluated(self, fraction: float) -> None:
        self._progress.update(self._evaluating, completed=100 * fraction, visible=fraction < 1)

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
