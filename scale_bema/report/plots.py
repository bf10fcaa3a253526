"""The report's two plots, of the training and the held-out loss, for one run or for several."""

import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator
from PIL import Image

from scale_bema.report.records import LIVE, TUNED, Weights
from scale_bema.report.summary import Run
from scale_bema.text import printable, shortened, shortened_apart

# Okabe and Ito's colours, which colour-blind readers can tell apart, with a wine red in place of
# their pale yellow. Several runs are coloured by run, and a single one by kind of weights.
RUN_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#882255"),
    *(to_hex(colormaps["tab20b"](n)) for n in range(20)),
    *(to_hex(colormaps["Set2"](n)) for n in range(4)),
)
_WEIGHTS_COLOURS = defaultdict(
    lambda: "#0072B2", live="#222222", ema="#E69F00", power="#882255", tuned="#009E73"
)
_EXTRA_AVERAGE_COLOURS = ("#CC79A7", "#56B4E9", "#D55E00", "#8C6D31")
_FAINT, _NEUTRAL, _ALARM = "#BBBBBB", "#777777", "#C00000"
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "live weights": {"linestyle": "--", "linewidth": 1.1, "markerfacecolor": "white"},
    "average": {"linestyle": "-", "linewidth": 1.8},
}

# A longer training curve is drawn as this many means. Noisy curves would hide one another.
_POINTS_OF_ONE_RUN, _POINTS_OF_SEVERAL_RUNS = 1000, 100
_MAX_RANKED = 18
_NOT_FINITE = "not finite"

_DPI, _PLOT_INCHES, _LINE_INCHES, _CHARACTERS_PER_INCH = 130, (5.4, 4.0), 0.2, 11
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


def plot_images(runs: Sequence[Run]) -> dict[str, Image.Image]:
    """The plots that have data, by title."""
    width, height = _PLOT_INCHES
    height += len(runs) // 2 * _LINE_INCHES  # Room for the legend.
    images = {}
    for draw in (draw_training_loss, draw_held_out_loss):
        with _our_style():
            figure = Figure((width, height), _DPI, layout="constrained")
            draw(axes := figure.add_subplot(), runs)
            if title := axes.get_title():  # A plot without data gets no title.
                images[title] = _image(figure)
    return images


def verdict_image(run: Run) -> Image.Image:
    """The run's name, status and verdict, as wide as two plots."""
    inches = 2 * _PLOT_INCHES[0]

    def wrapped(text: str, room: float) -> list[str]:
        width = int(room * _CHARACTERS_PER_INCH)
        return textwrap.wrap(printable(text), width, break_on_hyphens=False)

    lines = [(line, "bold") for line in wrapped(run.name, 0.8 * inches)]
    for text in (run.status, *run.lines):
        lines += [(line, "normal") for line in wrapped(text, inches)]
    with _our_style():
        figure = Figure((inches, (len(lines) + 1.5) * _LINE_INCHES), _DPI)
        for number, (line, weight) in enumerate(lines):
            height = 1 - (number + 1.8) / (len(lines) + 1.5)
            figure.text(0.01, height, line, size=10, weight=weight, parse_math=False)
        return _image(figure)


def draw_training_loss(axes: Axes, runs: Sequence[Run]) -> None:
    """Means over groups of steps. A single run also gets each group's range, which shows spikes."""
    one_run = len(runs) == 1
    shown, widest = [], 1
    for number, run in enumerate(runs):
        if not run.steps:
            continue
        steps, losses = np.asarray(run.steps), np.asarray(run.losses)
        width = math.ceil(len(steps) / (_POINTS_OF_ONE_RUN if one_run else _POINTS_OF_SEVERAL_RUNS))
        starts = np.arange(0, len(steps), width)
        sizes = np.diff([*starts, len(steps)])
        finite = np.add.reduceat(~np.isnan(losses), starts, dtype=int)
        middles = np.add.reduceat(steps, starts) / sizes
        means = np.add.reduceat(np.nan_to_num(losses), starts) / np.where(finite, finite, np.nan)

        if one_run:
            colour, label = _WEIGHTS_COLOURS["live"], None
        else:
            colour, label = RUN_COLOURS[number], _run_label(number, runs)
        if one_run and width > 1:
            label = f"mean and range of {width:,} steps"
            low, high = np.fmin.reduceat(losses, starts), np.fmax.reduceat(losses, starts)
            # A spike is too narrow to have an area, so the band needs an edge.
            axes.fill_between(middles, low, high, color=_FAINT, linewidth=0.8)
        marker = "." if len(means) < (50 if one_run else 20) else ""
        axes.plot(middles, means, color=colour, linewidth=1.2, marker=marker, label=label)
        _mark_not_finite(axes, middles[finite < sizes], _ALARM if one_run else colour)
        shown.append(losses if one_run else means)
        widest = max(widest, width)
    in_means = f", in means of up to {widest:,} steps" if widest > 1 and not one_run else ""
    if shown:
        _decorate(axes, f"Training loss{in_means}", np.concatenate(shown), runs)


def draw_held_out_loss(axes: Axes, runs: Sequence[Run]) -> None:
    """All weights of a single run, or the live weights and the main average of several."""
    one_run = len(runs) == 1
    if one_run and len(runs[0].held_out) == 1:
        _draw_ranking(axes, *next(iter(runs[0].held_out.items())))
        return
    shown: list[float] = []
    for number, run in enumerate(runs):
        curves = run.held_out_curves
        styles = _styles_by_weights(curves) if one_run else _styles_of_run(run, RUN_COLOURS[number])
        for weights, curve in curves.items():
            if weights in styles:
                marker = "o" if len(curve) < (50 if one_run else 20) else ""
                style: dict[str, Any] = {"marker": marker, "markersize": 3.5} | styles[weights]
                axes.plot([*curve], [*curve.values()], **style)
                failed = [step for step, loss in curve.items() if math.isnan(loss)]
                _mark_not_finite(axes, failed, _ALARM if one_run else RUN_COLOURS[number])
                shown += curve.values()
        if curves and not one_run:
            axes.plot(
                [], [], color=RUN_COLOURS[number], linewidth=3, label=_run_label(number, runs)
            )
    # The legend names each line style once, if a run has used it.
    for label, style in _LINE_STYLES.items():
        if any(line.get_gid() == label for line in axes.lines):
            axes.plot([], [], color=_NEUTRAL, marker="o", markersize=3.5, label=label, **style)
    if shown:
        _decorate(axes, "Held-out loss", np.asarray(shown), runs)


def _styles_by_weights(curves: Mapping[Weights, dict[int, float]]) -> dict[Weights, dict[str, Any]]:
    """The best few extra averages get a colour. The others share a grey and one label."""
    extra = {w: np.fmin.reduce([*curve.values()]) for w, curve in curves.items() if w.average}
    extra_colours = dict(zip(_best_first(extra), _EXTRA_AVERAGE_COLOURS, strict=False))
    grey_label = f"{len(extra) - len(extra_colours)} more"
    styles = {}
    for weights in curves:
        style = {"color": _WEIGHTS_COLOURS[weights.kind], "label": _short(weights), "zorder": 2.5}
        if weights == TUNED:
            style |= {"marker": "*", "markersize": 11, "linestyle": "", "zorder": 3}
        elif weights in extra_colours:
            style |= {"color": extra_colours[weights], "zorder": 2}
        elif weights in extra:
            style |= {"color": _FAINT, "label": grey_label, "zorder": 1}
            grey_label = ""
        styles[weights] = style
    return styles


def _styles_of_run(run: Run, colour: str) -> dict[Weights, dict[str, Any]]:
    kinds = {LIVE: "live weights"} | ({run.average: "average"} if run.average else {})
    return {w: {"color": colour, "gid": kind, **_LINE_STYLES[kind]} for w, kind in kinds.items()}


def _draw_ranking(axes: Axes, step: int, losses: dict[Weights, float]) -> None:
    """Rank the weights of a single evaluation. As curves of one point, they would overlap."""
    ranked = _best_first(losses)
    shown = [w for place, w in enumerate(ranked) if place < _MAX_RANKED or w == LIVE]
    for row, weights in enumerate(shown):
        axes.plot(losses[weights], row, "o", color=_WEIGHTS_COLOURS[weights.kind])
    if LIVE in losses:
        axes.axvline(losses[LIVE], color=_WEIGHTS_COLOURS["live"], linestyle="--", linewidth=1)
    labels = [_short(w) + (f" ({_NOT_FINITE})" if math.isnan(losses[w]) else "") for w in shown]
    axes.set_yticks(range(len(shown)), labels, parse_math=False, fontsize=8)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    which = f", best {_MAX_RANKED} of {len(ranked)}" if len(shown) < len(ranked) else ""
    axes.set(title=f"Held-out loss at step {step:,}{which}", xlabel="loss")
    axes.locator_params("x", nbins=5)
    _choose_scale(axes, "x", np.asarray([losses[weights] for weights in shown]))


def _mark_not_finite(axes: Axes, steps: Any, colour: str) -> None:
    """Crosses on the top edge, where they cannot be read as a loss."""
    if len(steps):
        on_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(steps, [1] * len(steps), "x", color=colour, gid=_NOT_FINITE, **on_edge)


def _decorate(axes: Axes, title: str, losses: np.ndarray, runs: Sequence[Run]) -> None:
    """Add resume lines, labels, a scale and a legend to a plot of `losses` over steps."""
    one_run = len(runs) == 1
    if any(line.get_gid() == _NOT_FINITE for line in axes.lines):
        axes.plot([], [], "x", color=_ALARM if one_run else _NEUTRAL, label=_NOT_FINITE)
    if one_run and runs[0].resumes:
        style: dict[str, Any] = {"colors": _NEUTRAL, "linestyles": ":", "linewidth": 1}
        full_height = axes.get_xaxis_transform()
        axes.vlines(runs[0].resumes, 0, 1, label="resumed", transform=full_height, **style)
    axes.set(title=title, xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    _choose_scale(axes, "y", losses)

    # The legend goes below the plot, in as many columns as fit.
    figure, labels = axes.figure, axes.get_legend_handles_labels()[1]
    for columns in range(min(len(labels), 4), 0, -1):
        figure.legends.clear()
        legend = figure.legend(loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        if legend.get_window_extent().width <= 0.95 * figure.bbox.width:
            break


def _choose_scale(axes: Axes, which: str, losses: np.ndarray) -> None:
    """Logarithmic if one spike would otherwise flatten all the rest."""
    finite, axis = losses[~np.isnan(losses)], getattr(axes, f"{which}axis")
    if finite.size and finite.min() > 0 and finite.max() > 20 * finite.min():
        axes.set(**{f"{which}scale": "log"})
        axis.set_major_formatter(FuncFormatter(lambda loss, _: f"{loss:g}"))
        axis.set_minor_formatter(LogFormatter())
    else:
        axis.get_major_formatter().set_useOffset(False)


def _best_first(losses: Mapping[Weights, float]) -> list[Weights]:
    return sorted(losses, key=lambda key: math.inf if math.isnan(losses[key]) else losses[key])


def _run_label(number: int, runs: Sequence[Run]) -> str:
    """The run's number and name. Without the number, matplotlib would hide a label like `_name`."""
    return f"{number + 1}  {shortened_apart([printable(run.name) for run in runs], 32)[number]}"


def _short(weights: Weights) -> str:
    return shortened(printable(str(weights)), 22)


@contextmanager
def _our_style() -> Iterator[None]:
    """Ignores the user's matplotlibrc, which might pass the runs' names through TeX."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _image(figure: Figure) -> Image.Image:
    data, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, data).convert("RGB")
