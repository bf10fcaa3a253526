"""The study's figure: a panel for each task, with a bar for each set of weights."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.study.results import Cell

_BAR = 0.22


def draw(cells: Sequence[Cell], path: Path) -> None:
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
