"""The study's results: each run against the live weights, as Markdown tables and a figure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

TOLERANCE = 0.005
"""The most by which the shipped weights may trail the live loss."""
COOLDOWN_SHARE = 0.85
"""The least that they must gain at a constant rate, as a share of what a cooldown gains."""


@dataclass(frozen=True)
class Cell:
    """One task under one learning-rate schedule, with a run for each seed."""

    task: str
    schedule: str
    rate: float
    runs: Sequence[dict[str, Any]]
    """For each seed, a metric's value by the name of the weights."""
    decayed: Sequence[dict[str, Any]] | None = None
    """At a constant rate: the runs of the same seeds with a decaying one."""
    cooled: Sequence[float] | None = None
    """At a constant rate: the live loss of each seed when only the last steps decay."""

    def live(self, metric: str = "loss") -> list[float]:
        return [run[metric]["live"] for run in self.runs]

    def changes(self, weights: str, metric: str = "loss") -> list[float]:
        """Each seed's value less its own live value: seeds differ more than averages do."""
        return [run[metric][weights] - run[metric]["live"] for run in self.runs]

    def decay_changes(self, metric: str = "loss") -> list[float]:
        """What a real decay does to each seed's live value. Empty if the rate decays already."""
        if self.decayed is None:
            return []
        pairs = zip(self.decayed, self.live(metric), strict=True)
        return [run[metric]["live"] - live for run, live in pairs]

    def cooldown_changes(self) -> list[float]:
        if self.cooled is None:
            return []
        return [cooled - live for cooled, live in zip(self.cooled, self.live(), strict=True)]

    def share_of(self, baseline: Sequence[float]) -> float | None:
        """The gain of auto as a share of the baseline's gain, if the baseline gains anything."""
        return mean(self.changes("auto")) / mean(baseline) if mean(baseline) < 0 else None

    def misses(self) -> list[str]:
        """The targets that the means over seeds miss, each named after its baseline."""
        auto = mean(self.changes("auto"))
        met = {"live": auto <= TOLERANCE, "standard": auto <= mean(self.changes("standard"))}
        if self.cooled is not None:
            met["cooldown"] = auto <= COOLDOWN_SHARE * mean(self.cooldown_changes())
        return [target for target, is_met in met.items() if not is_met]


def loss_table(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        changes = [cell.changes(name) for name in ("standard", "power", "auto")]
        misses = ", ".join(cell.misses()) or "none"
        return [
            _title(cell),
            f"{mean(cell.live()):.3f}",
            *map(_mean_and_deviation, changes),
            misses,
        ]

    head = ["Run", "Live loss", "Standard BEMA", "Power average", "Auto", "Misses"]
    return _table(head, map(row, cells))


def decay_table(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        entries = [_title(cell)]
        for baseline in (cell.cooldown_changes(), cell.decay_changes()):
            share = cell.share_of(baseline)
            entries += [
                _mean_and_deviation(baseline),
                "" if share is None else _with_minus_signs(f"{share:.0%}"),
            ]
        return entries

    head = ["Run", "Cooldown", "Auto / cooldown", "Decay", "Auto / decay"]
    return _table(head, (row(cell) for cell in cells if cell.decayed))


def lora_table(cells: Sequence[Cell]) -> str:
    names = "auto without γ = 3", "auto"
    own = (cell for cell in cells if names[0] in cell.runs[0]["loss"])
    rows = (
        [_title(cell), *(_mean_and_deviation(cell.changes(name)) for name in names)] for cell in own
    )
    return _table(["Run", "Without γ = 3", "With it"], rows)


def accuracy_table(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        names = "standard", "power", "auto", "by accuracy"
        changes = (cell.changes(name, "accuracy") for name in names)
        points = (
            _mean_and_deviation([100 * value for value in values], digits=1) for values in changes
        )
        return [_title(cell), f"{mean(cell.live('accuracy')):.1%}", *points]

    head = ["Run", "Live", "Standard BEMA", "Power average", "Auto by loss", "Auto by accuracy"]
    return _table(head, (row(cell) for cell in cells if "accuracy" in cell.runs[0]))


def _title(cell: Cell) -> str:
    return f"{cell.task}, {cell.schedule}"


def _mean_and_deviation(values: Sequence[float], digits: int = 3) -> str:
    if not values:
        return ""
    deviation = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return _with_minus_signs(f"{mean(values):+.{digits}f}{deviation}")


def _with_minus_signs(text: str) -> str:
    return text.replace("-", "−")


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


_BAR = 0.22


def draw_figure(cells: Sequence[Cell], path: Path) -> None:
    """A panel for each task, with a bar for each set of weights."""
    tasks = {task: [*own] for task, own in groupby(cells, key=lambda cell: cell.task)}
    figure = Figure(figsize=(2.5 * len(tasks), 3.9), layout="constrained")
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, (task, own) in zip(panels, tasks.items(), strict=True):
        for place, cell in enumerate(own):
            _draw_cell(axes, place, cell)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(range(len(own)), [cell.schedule for cell in own])
        axes.set(title=task, xlabel="learning rate")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out loss less the live weights'\n(lower is better)")
    legend = dict(zip(*panels[0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=110)


def _draw_cell(axes: Axes, place: int, cell: Cell) -> None:
    bars = [
        ("standard", "standard BEMA", "#e69f00"),
        ("power", "power average (untuned)", "#56b4e9"),
        ("auto", "auto (the default)", "#005a8f"),
    ]
    for offset, (weights, label, color) in zip((-_BAR, 0, _BAR), bars, strict=True):
        changes, x = cell.changes(weights), place + offset
        axes.bar(x, mean(changes), _BAR, color=color, label=label)
        axes.plot([x] * len(changes), changes, "k.", markersize=3, label="one seed")
    if cell.decayed:
        ends = place - 2 * _BAR, place + 2 * _BAR
        axes.hlines(mean(cell.decay_changes()), *ends, "#c1272d", "--", label="a real decay")
        axes.hlines(mean(cell.cooldown_changes()), *ends, "#c1272d", ":", label="a late cooldown")
