"""The plots as images, and the PNG that has them below each run's verdict."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from scale_bema.report import overlay, panels
from scale_bema.report.run import Run
from scale_bema.text import printable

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
    drawings = [partial(panels.training, log=runs[0]), partial(panels.held_out, log=runs[0])]
    if len(runs) > 1:
        drawings = [
            partial(overlay.overlay_training, runs=runs),
            partial(overlay.overlay_held_out, runs=runs),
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
