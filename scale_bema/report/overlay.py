"""The two plots of several runs. Each draws on one `Axes`, or returns False if it has no data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from scale_bema.report import panels
from scale_bema.report.log import LIVE
from scale_bema.report.run import Run

MAX_POINTS = 100
"""Noisier training curves would hide one another."""

# The first eight are Okabe and Ito's, with a wine red in place of their pale yellow.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#882255"),
    *(to_hex(colormaps["tab20b"](n)) for n in range(20)),
    *(to_hex(colormaps["Set2"](n)) for n in range(4)),
)
_LIVE_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1.1, "markerfacecolor": "white"}
_AVERAGE_STYLE: dict[str, Any] = {"linestyle": "-", "linewidth": 1.8}


def training(axes: Axes, runs: Sequence[Run]) -> bool:
    curves = [(n, panels.thinned(run, MAX_POINTS)) for n, run in enumerate(runs) if run.steps]
    if not curves:
        return False
    for number, curve in curves:
        style: dict[str, Any] = {"color": COLOURS[number], "label": _label(number, runs)}
        marker = "." if len(curve.steps) < 20 else ""
        axes.plot(curve.steps, curve.means, linewidth=1.3, marker=marker, **style)
        _mark_not_finite(axes, curve.not_finite, number)
    width = max(curve.width for _, curve in curves)
    title = "Training loss" + (f", in means of up to {width:,} steps" if width > 1 else "")
    panels.over_steps(axes, title, np.concatenate([curve.means for _, curve in curves]))
    return True


def held_out(axes: Axes, runs: Sequence[Run]) -> bool:
    losses: list[float] = []
    drawn = {}
    for number, run in enumerate(runs):
        kinds = (LIVE, "live weights", _LIVE_STYLE), (run.average, "average", _AVERAGE_STYLE)
        for weights, kind, style in kinds:
            if curve := {s: row[weights] for s, row in run.held_out.items() if weights in row}:
                marks = {"marker": "o" if len(curve) < 20 else "", "markersize": 4}
                axes.plot([*curve], [*curve.values()], color=COLOURS[number], **style | marks)
                _mark_not_finite(axes, [s for s in curve if np.isnan(curve[s])], number)
                losses += curve.values()
                drawn[kind] = style
        if run.held_out:
            axes.plot([], [], color=COLOURS[number], linewidth=3, label=_label(number, runs))
    for kind, style in drawn.items():
        axes.plot([], [], color="#777777", marker="o", markersize=4, label=kind, **style)
    if drawn:
        panels.over_steps(axes, "Held-out loss", losses)
    return bool(drawn)


def _label(number: int, runs: Sequence[Run]) -> str:
    """The number tells apart names that are alike once shortened."""
    return f"{number + 1}  {panels.short(runs[number].name, 32)}"


def _mark_not_finite(axes: Axes, steps: Any, number: int) -> None:
    heights, across = [0.97 - 0.03 * (number % 8)] * len(steps), axes.get_xaxis_transform()
    if heights:
        axes.plot(steps, heights, "x", color=COLOURS[number], transform=across)
