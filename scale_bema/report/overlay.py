"""The two plots of several runs. Each draws on one `Axes`, or returns False if it has no data."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from scale_bema.report import panels
from scale_bema.report.log import LIVE
from scale_bema.report.run import Run
from scale_bema.text import printable, shortened_apart

MAX_OVERLAID_POINTS = 100
"""Noisier training curves would hide one another."""

# The first eight are Okabe and Ito's, with a wine red in place of their pale yellow.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#882255"),
    *(to_hex(colormaps["tab20b"](n)) for n in range(20)),
    *(to_hex(colormaps["Set2"](n)) for n in range(4)),
)
_NEUTRAL, _NOT_FINITE = "#777777", "not finite"
_LIVE_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 1.1, "markerfacecolor": "white"}
_AVERAGE_STYLE: dict[str, Any] = {"linestyle": "-", "linewidth": 1.8}


def overlay_training(axes: Axes, runs: Sequence[Run]) -> bool:
    curves = [
        (n, panels.thinned(run, MAX_OVERLAID_POINTS)) for n, run in enumerate(runs) if run.steps
    ]
    if not curves:
        return False
    for number, curve in curves:
        style: dict[str, Any] = {"color": COLOURS[number], "label": _label(number, runs)}
        marker = "." if len(curve.steps) < 20 else ""
        axes.plot(curve.steps, curve.means, linewidth=1.3, marker=marker, **style)
        _mark_run_not_finite(axes, curve.not_finite, number)
    width = max(curve.width for _, curve in curves)
    title = "Training loss" + (f", in means of up to {width:,} steps" if width > 1 else "")
    _finish(axes, title, np.concatenate([curve.means for _, curve in curves]))
    return True


def overlay_held_out(axes: Axes, runs: Sequence[Run]) -> bool:
    losses: list[float] = []
    drawn = {}
    for number, run in enumerate(runs):
        kinds = (LIVE, "live weights", _LIVE_STYLE), (run.average, "average", _AVERAGE_STYLE)
        for weights, kind, style in kinds:
            if curve := {s: row[weights] for s, row in run.held_out.items() if weights in row}:
                line: dict[str, Any] = {
                    "markersize": 4,
                    "color": COLOURS[number],
                    "marker": "o" if len(curve) < 20 else "",
                }
                axes.plot([*curve], [*curve.values()], **style, **line)
                _mark_run_not_finite(axes, [s for s in curve if np.isnan(curve[s])], number)
                losses += curve.values()
                drawn[kind] = style
        if run.held_out:
            axes.plot([], [], color=COLOURS[number], linewidth=3, label=_label(number, runs))
    for kind, style in drawn.items():
        axes.plot([], [], color=_NEUTRAL, marker="o", markersize=4, label=kind, **style)
    if drawn:
        _finish(axes, "Held-out loss", losses)
    return bool(drawn)


def _label(number: int, runs: Sequence[Run]) -> str:
    """The number is the one that the page's tables have."""
    return f"{number + 1}  {shortened_apart([printable(run.name) for run in runs], 32)[number]}"


def _mark_run_not_finite(axes: Axes, steps: Any, number: int) -> None:
    """On the top edge, where it cannot be read as a loss."""
    if len(steps):
        style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(steps, [1] * len(steps), "x", color=COLOURS[number], gid=_NOT_FINITE, **style)


def _finish(axes: Axes, title: str, losses: Iterable[float]) -> None:
    if any(line.get_gid() == _NOT_FINITE for line in axes.lines):
        axes.plot([], [], "x", color=_NEUTRAL, label=_NOT_FINITE)
    panels.over_steps(axes, title, losses)
