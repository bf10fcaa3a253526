"""Show what the trainer would learn from its data, and all that it would drop or cut.

Takes the trainer's own --config and flags as well as the options below. It loads no weights,
and it fills the token cache for the run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from scale_bema.batches import Example
from scale_bema.cli.flags import Parser
from scale_bema.data import load_data
from scale_bema.data.cache import cache_dir
from scale_bema.errors import InputError
from scale_bema.text import first_few, printable
from scale_bema.train.config import parse_config
from scale_bema.train.model import max_positions, model_config, model_tokenizer

PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


def main(argv: list[str]) -> int:
    args, trainer_flags = _parser().parse_known_args(argv)
    if min(args.examples, args.rows) < 0:
        raise InputError("--examples and --rows cannot be negative.")
    config = parse_config(trainer_flags)
    positions, tokenizer = max_positions(model_config(config.model)), model_tokenizer(config.model)
    cached = replace(config.data, cache_dir=cache_dir(config.data))
    data = load_data(cached, tokenizer, max_positions=positions)

    lines = [*_examples(data.train, args.examples, tokenizer)]
    lines += [*_length_table({"train": data.train, "eval": data.eval}), ""]
    counted = data.places()
    for note in data.notes:
        places = counted.get(note, [])
        lines += [note, *(f"  {place}" for place in places[: args.rows])]
        if len(places) > args.rows:
            lines.append(f"  and {len(places) - args.rows:,} more (--rows)")
    stops = first_few(tokenizer.convert_ids_to_tokens(data.stop_ids))
    lines.append(f"The exported models will stop generating at {stops}.")
    print(*map(printable, lines), sep="\n")
    return 0


def _examples(examples: Sequence[Example], count: int, tokenizer: Any) -> Iterator[str]:
    """Lines that show `count` examples, evenly spaced so that each large source appears."""
    for index in np.linspace(0, len(examples) - 1, min(count, len(examples)), dtype=int).tolist():
        example = examples[index]
        yield (
            f"Example {index + 1:,} of {len(examples):,}: {len(example.tokens):,} tokens, with a "
            f"loss on the {_has_loss(example).sum():,} between « and »."
        )
        yield from (f"  {line}" for line in _marked(example, tokenizer).split("\n"))
        yield ""


def _has_loss(example: Example) -> np.ndarray:
    return np.pad(np.asarray(example.loss_mask) > 0, (example.prompt_len, 0))


def _marked(example: Example, tokenizer: Any) -> str:
    """The example's text, with « and » around the tokens that have a loss."""
    text, end, shown = "", 0, 0
    for has_loss, run in groupby(_has_loss(example)):
        end += len(list(run))
        # Decode from the start, since a part that is decoded alone can lose its leading space.
        decoded = tokenizer.decode(example.tokens[:end], clean_up_tokenization_spaces=False)
        text += f"«{decoded[shown:]}»" if has_loss else decoded[shown:]
        shown = len(decoded)
    return text


def _length_table(parts: dict[str, Sequence[Example]]) -> Iterator[str]:
    def row(label: str, cells: list[str]) -> str:
        return f"{label:<20}" + "".join(f"{cell:>10}" for cell in cells)

    yield row("Tokens", [*PERCENTILES, "total"])
    for role, examples in parts.items():
        counts = np.array([(len(e.tokens), _has_loss(e).sum()) for e in examples])
        for label, column in zip((role, f"{role}, with a loss"), counts.T, strict=True):
            figures = [*np.percentile(column, [*PERCENTILES.values()]), column.sum()]
            yield row(label, [f"{figure:,.0f}" for figure in figures])


def _parser() -> Parser:
    parser = Parser(
        prog="scale-bema data",
        usage="%(prog)s [--config FILE] [trainer flags] [options]",
        description=__doc__,
    )
    add = parser.add_argument
    add("--examples", metavar="N", type=int, default=3, help="examples to show (default: 3)")
    rows = "rows to list for each kind of drop or cut (default: 10)"
    add("--rows", metavar="N", type=int, default=10, help=rows)
    return parser
