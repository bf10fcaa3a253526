"""The HTML page: one file, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from scale_bema.report import picture
from scale_bema.report.picture import Section
from scale_bema.report.run import LIVE, Weights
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
        "loss": lambda loss: f"{loss:.4f}" if math.isfinite(loss) else "not finite",
    }
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(sections=sections, maker=picture.MAKER, table=_table)


def _table(section: Section) -> tuple[list[int], list[Weights]]:
    """The last evaluations with the one that the advice rests on, and the weights in them."""
    held_out = section.run.held_out
    last = [*held_out][-MAX_EVALUATIONS:]
    steps = [step for step in held_out if step in last or step == section.advice.step]
    rows = dict.fromkeys(weights for step in steps for weights in held_out[step])
    return steps, sorted(rows, key=lambda weights: weights != LIVE)
