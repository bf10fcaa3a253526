"""Writes the report: a PNG, and an HTML page that has no script and nothing to fetch."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
from PIL import Image, PngImagePlugin

from scale_bema.errors import InputError
from scale_bema.files import atomic_write
from scale_bema.report.differences import Differences
from scale_bema.report.plots import RUN_COLOURS, plot_images, verdict_image
from scale_bema.report.records import LIVE, Log, Weights
from scale_bema.report.summary import Run
from scale_bema.text import printable, shortened, shortened_apart

_MAKER = "scale-bema report"
"""Written near the start of both files. An existing file is replaced only if it has this text."""

_MAX_EVALUATIONS = 6  # Columns in a run's table.
_MAX_ROWS = 300  # Settings or versions that differ.
_MAX_CHARACTERS = 400  # In a line of a diff.


def write_report(
    png: Path, html: Path, runs: Sequence[Run], differences: Differences | None
) -> None:
    plots = plot_images(runs)
    contents = {png: _png(_sheet(runs, plots)), html: _html(runs, plots, differences).encode()}
    try:
        for path in filter(Path.exists, contents):
            with path.open("rb") as file:
                if _MAKER.encode() not in file.read(256):
                    raise InputError(f"{path} is not an earlier report. Choose an --output_dir.")
        for path, content in contents.items():
            with atomic_write(path) as partial:
                partial.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another --output_dir."
        ) from None


def _sheet(runs: Sequence[Run], plots: Mapping[str, Image.Image]) -> Image.Image:
    """Each run's verdict in a row of its own, and the plots side by side below."""
    rows = [[verdict_image(run)] for run in runs]
    if plots:
        rows.append(list(plots.values()))
    sheet = Image.new("RGB", (rows[0][0].width, sum(row[0].height for row in rows)), "white")
    top = 0
    for row in rows:
        for place, image in enumerate(row):
            sheet.paste(image, (place * image.width, top))
        top += row[0].height
    return sheet


def _png(image: Image.Image) -> bytes:
    data, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("Software", _MAKER)
    image.save(data, "PNG", pnginfo=info)
    return data.getvalue()


def _html(
    runs: Sequence[Run], plots: Mapping[str, Image.Image], differences: Differences | None
) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # What a macro returns is HTML already.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
    )
    environment.filters |= {
        "base64": lambda image: base64.b64encode(_png(image)).decode(),
        "count": "{:,}".format,
        "cut": shortened,
        "cut_apart": shortened_apart,
        "score": _score,
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        runs=runs,
        names=[run.name for run in runs],
        plots=plots,
        differences=differences,
        colours=RUN_COLOURS,
        live=LIVE,
        maker=_MAKER,
        table=_table,
        max_rows=_MAX_ROWS,
        max_characters=_MAX_CHARACTERS,
    )


def _score(score: float | None) -> str:
    return f"{score:.4f}" if score is not None and math.isfinite(score) else "not finite"


def _table(log: Log) -> tuple[list[int], list[Weights]]:
    """The columns and rows of a run's table: the last evaluated steps, and the weights."""
    steps = [*log.held_out][-_MAX_EVALUATIONS:]
    rows = dict.fromkeys(weights for step in steps for weights in log.held_out[step])
    return steps, sorted(rows, key=lambda weights: weights != LIVE)
