"""The two plots of a run. Each draws on one `Axes`, or returns False if it has no data."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

from scale_bema.report.log import LIVE, TUNED, Log, Weights
from scale_bema.text import printable, shortened

MAX_POINTS = 1000
"""A longer training curve is drawn as this many means, over the range of what each stands for."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = defaultdict(
    lambda: "#0072B2", live="#222222", ema="#E69F00", power="#882255", tuned="#009E73"
)
_EXTRA_COLOURS = ("#CC79A7", "#56B4E9", "#D55E00", "#8C6D31")
_FAINT, _ALARM = "#BBBBBB", "#C00000"
_MAX_ROWS = 18


class Thinned(NamedTuple):
    """A training curve in groups of `width` steps."""

    width: int
    steps: np.ndarray
    means: np.ndarray
    low: np.ndarray
    high: np.ndarray
    not_finite: np.ndarray
    """The `steps` of the groups that hold such a loss."""


def thinned(log: Log, points: int) -> Thinned:
    steps, losses = np.asarray(log.steps), np.asarray(log.losses)
    starts = np.arange(0, len(steps), width := math.ceil(len(steps) / points))
    counts = np.add.reduceat(~np.isnan(losses), starts, dtype=int)
    sizes = np.diff([*starts, len(steps)])
    at = np.add.reduceat(steps, starts) / sizes
    means = np.add.reduceat(np.nan_to_num(losses), starts) / np.where(counts, counts, np.nan)
    low, high = np.fmin.reduceat(losses, starts), np.fmax.reduceat(losses, starts)
    return Thinned(width, at, means, low, high, at[counts < sizes])


def training(axes: Axes, log: Log) -> bool:
    if not log.steps:
        return False
    width, at, means, low, high, not_finite = thinned(log, MAX_POINTS)
    label = f"mean and range of {width:,} steps" if width > 1 else None
    marker = "." if len(at) < 50 else ""
    axes.plot(at, means, color=_COLOURS["live"], linewidth=1, marker=marker, label=label)
    if width > 1:
        axes.fill_between(at, low, high, color=_FAINT, linewidth=0.8)  # a spike is all edge
    _mark_not_finite(axes, not_finite)
    over_steps(axes, "Training loss", np.asarray(log.losses), log.resumes)
    return True


def held_out(axes: Axes, log: Log) -> bool:
    if not log.held_out:
        return False
    curves: dict[Weights, dict[int, float]] = defaultdict(dict)
    for step, losses in log.held_out.items():
        for weights, loss in losses.items():
            curves[weights][step] = loss
    if len(log.held_out) == 1:
        _one_evaluation(axes, *next(iter(log.held_out.items())))
        return True
    extra = {w: np.fmin.reduce([*curve.values()]) for w, curve in curves.items() if w.average}
    colours = dict(zip(_best_first(extra), _EXTRA_COLOURS, strict=False))
    others = f"{len(extra) - len(colours)} more"
    for weights, curve in curves.items():
        colour = colours.get(weights, _FAINT) if weights in extra else _COLOURS[weights.kind]
        style: dict[str, Any] = {"marker": "o" if len(curve) < 50 else "", "markersize": 3}
        if weights == TUNED:
            style = {"marker": "*", "markersize": 11, "linestyle": "", "zorder": 3}
        style.setdefault("zorder", 2 if weights in extra else 2.5)
        label = _short(str(weights))
        if colour == _FAINT:
            style["zorder"], label, others = 1, others, ""
        axes.plot([*curve], [*curve.values()], color=colour, label=label, **style)
    failed = [step for step, row in log.held_out.items() if any(map(math.isnan, row.values()))]
    _mark_not_finite(axes, failed)
    values = (loss for curve in curves.values() for loss in curve.values())
    over_steps(axes, "Held-out loss", values, log.resumes)
    return True


def _one_evaluation(axes: Axes, step: int, losses: dict[Weights, float]) -> None:
    """Curves of one point each would lie on top of one another."""
    ranked = _best_first(losses)
    shown = [w for place, w in enumerate(ranked) if place < _MAX_ROWS or w == LIVE]
    for row, weights in enumerate(shown):
        axes.plot(losses[weights], row, "o", color=_COLOURS[weights.kind])
    if LIVE in losses:
        axes.axvline(losses[LIVE], color=_COLOURS["live"], linestyle="--", linewidth=1)
    labels = [_short(str(w)) + " (not finite)" * math.isnan(losses[w]) for w in shown]
    axes.set_yticks(range(len(shown)), labels, parse_math=False, fontsize=8)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    which = f", best {_MAX_ROWS} of {len(ranked)}" if len(shown) < len(ranked) else ""
    axes.set(title=f"Held-out loss at step {step:,}{which}", xlabel="loss")
    axes.locator_params("x", nbins=5)
    _scale(axes, "x", (losses[weights] for weights in shown))


def _best_first(losses: dict[Any, float]) -> list[Any]:
    return sorted(losses, key=lambda key: math.inf if math.isnan(losses[key]) else losses[key])


def over_steps(
    axes: Axes, title: str, losses: Iterable[float], resumes: Sequence[int] = ()
) -> None:
    """Finish a plot of `losses` against the step: its scale, labels and legend."""
    if resumes:
        style: dict[str, Any] = {"colors": "#777777", "linestyles": ":", "linewidth": 1}
        across = axes.get_xaxis_transform()
        axes.vlines(resumes, 0, 1, label="resumed", transform=across, **style)
    axes.set(title=title, xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    _scale(axes, "y", losses)
    _legend(axes)


def _mark_not_finite(axes: Axes, places: Any) -> None:
    if len(places):
        top, across = [0.97] * len(places), axes.get_xaxis_transform()
        axes.plot(places, top, "x", color=_ALARM, transform=across, label="not finite")


def _scale(axes: Axes, which: str, losses: Iterable[float]) -> None:
    """Logarithmic if one spike would otherwise flatten all the rest."""
    values = losses if isinstance(losses, np.ndarray) else np.fromiter(losses, float)
    values, axis = values[~np.isnan(values)], getattr(axes, f"{which}axis")
    if values.size and values.min() > 0 and values.max() > 20 * values.min():
        axes.set(**{f"{which}scale": "log"})
        axis.set_major_formatter(FuncFormatter(lambda loss, _: f"{loss:g}"))
        axis.set_minor_formatter(LogFormatter())
    else:
        axis.get_major_formatter().set_useOffset(False)


def _legend(axes: Axes) -> None:
    """Below the plot, in as many columns as fit.

    No label starts with a user's name, since matplotlib hides those that start with `_`.
    """
    figure, labels = axes.figure, axes.get_legend_handles_labels()[1]
    for columns in range(min(len(labels), 4), 0, -1):
        figure.legends.clear()
        legend = figure.legend(loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        if legend.get_window_extent().width <= 0.95 * figure.bbox.width:
            break


def _short(label: str) -> str:
    return shortened(printable(label), 22)
