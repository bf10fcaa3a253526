"""The HTML page: one file, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
from PIL import Image

from scale_bema.report import plots as overlay
from scale_bema.report import plots as picture
from scale_bema.report.differences import Differences
from scale_bema.report.records import LIVE, Log, Weights
from scale_bema.report.summary import Run
from scale_bema.text import printable, shortened, shortened_apart

MAX_EVALUATIONS = 6
"""Columns in a run's table."""
MAX_ROWS = 300
"""Settings or versions that differ."""
MAX_CHARACTERS = 400
"""In a line of a diff."""


def page(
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
        "base64": lambda image: base64.b64encode(picture.png(image)).decode(),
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
        colours=overlay.COLOURS,
        live=LIVE,
        maker=picture.MAKER,
        table=_table,
        max_rows=MAX_ROWS,
        max_characters=MAX_CHARACTERS,
    )


def _score(score: float | None) -> str:
    return f"{score:.4f}" if score is not None and math.isfinite(score) else "not finite"


def _table(log: Log) -> tuple[list[int], list[Weights]]:
    """The last evaluations, and the weights in them."""
    steps = [*log.held_out][-MAX_EVALUATIONS:]
    rows = dict.fromkeys(weights for step in steps for weights in log.held_out[step])
    return steps, sorted(rows, key=lambda weights: weights != LIVE)
