"""The three plots of a run. Each draws on one `Axes`, or returns False if it has no data."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

from scale_bema.report.run import LIVE, TUNED, Run, Weights, finite_or_nan
from scale_bema.text import printable

MAX_POINTS = 1000
"""A longer training curve is drawn as this many means, over the range of what each stands for."""

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = defaultdict(
    lambda: "#0072B2", live="#222222", ema="#E69F00", power="#882255", tuned="#009E73"
)
_EXTRA_COLOURS = ("#CC79A7", "#56B4E9", "#D55E00", "#8C6D31")
_FAINT, _ALARM = "#BBBBBB", "#C00000"
_MAX_ROWS = 18


def training(axes: Axes, run: Run) -> bool:
    if not run.steps:
        return False
    steps, losses = np.asarray(run.steps), np.asarray(run.losses)
    starts = np.arange(0, len(steps), width := math.ceil(len(steps) / MAX_POINTS))
    finite = ~np.isnan(losses)
    counts, sizes = np.add.reduceat(finite, starts, dtype=int), np.diff([*starts, len(steps)])
    at = np.add.reduceat(steps, starts) / sizes
    means = np.add.reduceat(np.nan_to_num(losses), starts) / np.where(counts, counts, np.nan)
    label = f"mean and range of {width:,} steps" if width > 1 else None
    marker = "." if len(steps) < 50 else ""
    axes.plot(at, means, color=_COLOURS["live"], linewidth=1, marker=marker, label=label)
    if width > 1:
        low, high = np.fmin.reduceat(losses, starts), np.fmax.reduceat(losses, starts)
        axes.fill_between(at, low, high, color=_FAINT, linewidth=0.8)  # a spike is all edge
    _mark_not_finite(axes, at[counts < sizes])
    _over_steps(axes, run, "Training loss", losses[finite])
    return True


def held_out(axes: Axes, run: Run) -> bool:
    if not run.held_out:
        return False
    curves: dict[Weights, dict[int, float]] = defaultdict(dict)
    for step, losses in run.held_out.items():
        for weights, loss in losses.items():
            curves[weights][step] = loss
    if len(run.held_out) == 1:
        _one_evaluation(axes, *next(iter(run.held_out.items())))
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
    failed = [step for step, row in run.held_out.items() if any(map(math.isnan, row.values()))]
    _mark_not_finite(axes, failed)
    _over_steps(axes, run, "Held-out loss", (v for c in curves.values() for v in c.values()))
    return True


def search(axes: Axes, run: Run) -> bool:
    if run.tuning is None:
        return False
    trials, best = run.tuning.trials, run.tuning.best
    lines: dict[str | None, dict[float, float]] = defaultdict(dict)
    for trial in trials:
        if trial.alpha is not None:
            lines[trial.average][trial.alpha] = finite_or_nan(trial.loss)
    shrinks = {t.shrink or 0: t.loss for t in trials if (t.weights, t.average) == ("power", None)}
    if not lines:
        return False
    if len(shrinks) > 1:
        points = zip(*sorted((at, finite_or_nan(y)) for at, y in shrinks.items()), strict=True)
        axes.plot(*points, "o-", markersize=3, color=_COLOURS["power"], label="power average")
    lowest = {name: np.fmin.reduce([*line.values()]) for name, line in lines.items() if name}
    colours = {
        None: _COLOURS["bema"],
        **dict(zip(_best_first(lowest), _EXTRA_COLOURS, strict=False)),
    }
    for name, line in lines.items():
        label = _short(f"average {name}" if name else "main average") if name in colours else None
        points = zip(*sorted(line.items()), strict=True)
        axes.plot(*points, "o-", markersize=3, color=colours.get(name, _FAINT), label=label)
    standard = [t for t in trials if t.weights == "bema" and not t.searched and t.alpha]
    points = zip(*((t.alpha, finite_or_nan(t.loss)) for t in standard), strict=True)
    axes.plot(*points, "s", markersize=8, fillstyle="none", color="#555555", label="standard α")
    for trial in trials:
        won = trial == best
        label = f"best: {replace(trial, average=None)}" if won else str(LIVE)
        colour, loss = _COLOURS["tuned" if won else "live"], finite_or_nan(trial.loss)
        if won and (at := trial.shrink or trial.alpha) is not None:
            axes.plot(at, loss, "*", markersize=13, color=colour, label=label)
        elif won or trial.weights == "live":
            axes.axhline(loss, color=colour, linestyle="--", linewidth=1, label=label)
    _mark_not_finite(axes, [a for line in lines.values() for a in line if math.isnan(line[a])])
    axes.set_title(f"Search at step {run.tuning.step:,}, on {run.tuning.examples:,} examples")
    axes.set(
        xlabel="α (0 is the plain EMA)" + ", or shrink" * (len(shrinks) > 1),
        ylabel=run.tuning.metric,
    )
    _scale(axes, "y", (finite_or_nan(trial.loss) for trial in trials))
    _legend(axes)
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


def _over_steps(axes: Axes, run: Run, title: str, losses: Iterable[float]) -> None:
    if run.resumes:
        style: dict[str, Any] = {"colors": "#777777", "linestyles": ":", "linewidth": 1}
        across = axes.get_xaxis_transform()
        axes.vlines(run.resumes, 0, 1, label="resumed", transform=across, **style)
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
    """No label starts with a user's name, since matplotlib hides those that start with `_`."""
    if labels := axes.get_legend_handles_labels()[1]:
        columns = 3 if sum(sorted(map(len, labels))[-3:]) <= 50 else 2
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2)}
        for text in axes.legend(ncols=columns, fontsize=8, frameon=False, **below).get_texts():
            text.set_parse_math(False)


def _short(label: str) -> str:
    """Names that differ often do so at their end."""
    label = printable(label)
    return label if len(label) <= 22 else f"{label[:13]}…{label[-8:]}"
