"""The HTML page: one file, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from scale_bema.report import picture
from scale_bema.report.log import LIVE, Log, Weights
from scale_bema.report.picture import Section
from scale_bema.text import printable

MAX_EVALUATIONS = 6
"""Columns in a run's table."""


def page(sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(str(value)),
    )
    environment.filters |= {
        "base64": lambda image: base64.b64encode(picture.png(image)).decode(),
        "count": "{:,}".format,
        "score": _score,
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(sections=sections, maker=picture.MAKER, table=_table)


def _score(score: float | None) -> str:
    return f"{score:.4f}" if score is not None and math.isfinite(score) else "not finite"


def _table(log: Log) -> tuple[list[int], list[Weights]]:
    """The last evaluations, and the weights in them."""
    steps = [*log.held_out][-MAX_EVALUATIONS:]
    rows = dict.fromkeys(weights for step in steps for weights in log.held_out[step])
    return steps, sorted(rows, key=lambda weights: weights != LIVE)
