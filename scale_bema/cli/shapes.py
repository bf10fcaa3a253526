"""Print the shape of every batch tensor that a run's ranks would hold, without starting any.

Takes the trainer's own --config and flags as well as the options below.
"""

import sys
from typing import Any

from transformers import LlamaConfig

from scale_bema.batches import FieldShape, describe_shapes
from scale_bema.cli.flags import Parser
from scale_bema.data.tokenization import LengthLimit
from scale_bema.errors import InputError
from scale_bema.train.backends.batching import Batching
from scale_bema.train.backends.log_probs import chunk_len
from scale_bema.train.config import RunConfig, parse_config
from scale_bema.train.model import max_positions, model_config
from scale_bema.train.resolve import resolve
from scale_bema.train.settings import DTYPE_NAMES

UNKNOWN_LENGTH = 1024
"""Shown if neither the settings nor the model give a length."""
_FROM_THE_MODEL = ("hidden_size", "local_vocab", "chunk_len")
"""The dimensions that are shown by name if the model's config cannot be fetched."""


def main(argv: list[str]) -> int:
    args, trainer_flags = _parser().parse_known_args(argv)
    asked = parse_config(trainer_flags)
    fetched = _fetch_model_config(asked)
    model = fetched or _smallest_model_config(asked)
    world_size = asked.backend.model_ranks() if args.world_size is None else args.world_size
    config, _ = resolve(asked, world_size, model)
    text = model.get_text_config()
    limit = LengthLimit(config.data.max_length, max_positions(model)).tokens or UNKNOWN_LENGTH
    seq_len = limit if args.seq_len is None else args.seq_len
    response_len = seq_len // 2 if args.response_len is None else args.response_len

    batching = Batching.of(config, data_rank=0, obstacle=None)
    max_tokens = batching.budget(seq_len) if config.packing else None
    vocab_size = config.backend.padded_vocab_size(text.vocab_size)
    layout = config.backend.batch_layout(config.layout)
    rows = describe_shapes(
        layout,
        global_batch_size=config.global_batch_size,
        micro_batch_size=config.micro_batch_size,
        seq_len=seq_len,
        response_len=response_len,
        hidden_size=text.hidden_size,
        vocab_size=vocab_size,
        dtype=DTYPE_NAMES[config.precision],
        max_tokens=max_tokens,
        width_multiple=batching.width_multiple,
        chunk_len=chunk_len(vocab_size // layout.tensor),
    )

    packing = f" Packed into micro-batches of up to {max_tokens} tokens." if max_tokens else ""
    print(
        f"{config.describe_engine()}. Longest row: seq_len={seq_len}, "
        f"response_len={response_len}.{packing}\n"
    )
    used = [row for row in rows if config.backend.uses_batch_field(row, config.layout)]
    print(_table(used, unknown=() if fetched else _FROM_THE_MODEL))
    return 0


def _fetch_model_config(config: RunConfig) -> Any:
    """The model's config, or None if it cannot be fetched, as when offline or for a gated model."""
    try:
        return model_config(config.model)
    except InputError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        print(
            f"{str(error).splitlines()[0]}\nThe model's own sizes are therefore shown by name, and "
            f"the layout is not checked against it. --model also takes a folder that has only its "
            f"config.json.\n",
            file=sys.stderr,
        )
        return None


def _smallest_model_config(config: RunConfig) -> Any:
    """A stand-in for a config that cannot be fetched: the smallest model that fits the layout."""
    layers, heads = config.backend.smallest_model()
    return LlamaConfig(
        num_hidden_layers=layers,
        num_attention_heads=heads,
        hidden_size=2 * heads,
        intermediate_size=heads,
        max_position_embeddings=config.data.max_length or UNKNOWN_LENGTH,
    )


def _table(rows: list[FieldShape], unknown: tuple[str, ...]) -> str:
    def shape(row: FieldShape) -> str:
        sizes = zip(row.dims, row.shape, strict=True)
        return f"[{', '.join(dim if dim in unknown else str(size) for dim, size in sizes)}]"

    lines = [("group", "tensor", "shape", "dtype", "dimensions")] + [
        (row.group, f"{row.cls}.{row.field}", shape(row), row.dtype, " ".join(row.dims))
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _parser() -> Parser:
    parser = Parser(
        prog="scale-bema shapes",
        usage="%(prog)s [--config FILE] [trainer flags] [options]",
        description=__doc__,
    )
    for name, meaning in (
        ("world_size", "ranks in the job (default: those of one copy of the model)"),
        ("seq_len", "tokens in the longest row (default: data.max_length, or the model's)"),
        ("response_len", "tokens in the longest response (default: half of seq_len)"),
    ):
        parser.add_argument(f"--{name}", metavar="N", type=int, help=meaning)
    return parser
