"""The plots as images, and the PNG that has them below each run's verdict."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator
from PIL import Image, PngImagePlugin

from scale_bema.report.records import LIVE, TUNED, Log, Weights
from scale_bema.report.summary import Run
from scale_bema.text import printable, shortened, shortened_apart

# JOINED report.panels:
# The two plots of a run. Each draws on one `Axes`, or returns False if it has no data.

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


# JOINED report.overlay:
# The two plots of several runs. Each draws on one `Axes`, or returns False if it has no data.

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
    curves = [(n, thinned(run, MAX_OVERLAID_POINTS)) for n, run in enumerate(runs) if run.steps]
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
    over_steps(axes, title, losses)


# JOINED report.picture:
# The plots as images, and the PNG that has them below each run's verdict.

MAKER = "scale-bema report"
"""Written near the start of the PNG and the HTML page. Only files that have it are replaced."""

_DPI, _PANEL_INCHES, _LINE_INCHES, _CHARACTERS_PER_INCH = 130, (5.4, 4.0), 0.2, 11
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#EEEEEE",
    "font.size": 9,
    "legend.columnspacing": 1,
}


def plots(runs: Sequence[Run]) -> dict[str, Image.Image]:
    """By title. Several runs share each plot."""
    drawings = [partial(training, log=runs[0]), partial(held_out, log=runs[0])]
    if len(runs) > 1:
        drawings = [
            partial(overlay_training, runs=runs),
            partial(overlay_held_out, runs=runs),
        ]
    width, height = _PANEL_INCHES
    height += len(runs) // 2 * _LINE_INCHES  # for the legend
    images = {}
    for draw in drawings:
        with _drawing():
            figure = Figure((width, height), _DPI, layout="constrained")
            if draw(axes := figure.add_subplot()):
                images[axes.get_title()] = _image(figure)
    return images


def sheet(runs: Sequence[Run], images: Mapping[str, Image.Image]) -> Image.Image:
    """Each run's name and verdict, above the plots."""
    inches = 2 * _PANEL_INCHES[0]
    rows = [*([_heading(run, inches)] for run in runs), [*images.values()]]
    rows = [row for row in rows if row]
    whole = Image.new("RGB", (rows[0][0].width, sum(row[0].height for row in rows)), "white")
    top = 0
    for row in rows:
        for place, image in enumerate(row):
            whole.paste(image, (place * image.width, top))
        top += row[0].height
    return whole


def png(image: Image.Image) -> bytes:
    data, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("Software", MAKER)
    image.save(data, "PNG", pnginfo=info)
    return data.getvalue()


def _heading(run: Run, inches: float) -> Image.Image:
    def wrapped(text: str, room: float) -> list[str]:
        width = int(room * _CHARACTERS_PER_INCH)
        return textwrap.wrap(printable(text), width, break_on_hyphens=False)

    lines = [(line, "bold") for line in wrapped(run.name, 0.8 * inches)]
    for text in (run.status, *run.lines):
        lines += [(line, "normal") for line in wrapped(text, inches)]
    with _drawing():
        figure = Figure((inches, (len(lines) + 1.5) * _LINE_INCHES), _DPI)
        for number, (line, weight) in enumerate(lines):
            height = 1 - (number + 1.8) / (len(lines) + 1.5)
            figure.text(0.01, height, line, size=10, weight=weight, parse_math=False)
        return _image(figure)


@contextmanager
def _drawing() -> Iterator[None]:
    """Without the user's matplotlibrc, which might hand names to TeX."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _image(figure: Figure) -> Image.Image:
    data, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, data).convert("RGB")
