"""From the settings to tokenised training and held-out examples."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from scale_bema.batches import Example
from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import embedded_texts
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.order import Order
from scale_bema.data.readers.source import read_rows
from scale_bema.data.rows import Row
from scale_bema.data.schema import find_schema, require_schema
from scale_bema.data.store import ExampleStore
from scale_bema.data.tokenization import RowTokenizer
from scale_bema.data.truncation import LengthLimiter
from scale_bema.errors import InputError

SPLITS = {"train": ("train",), "eval": ("validation", "test")}
HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 500
FINGERPRINT_VERSION = 1


@dataclass(frozen=True)
class Data:
    """A run's examples."""

    train: Sequence[Example]
    eval: Sequence[Example]

    notes: list[str]
    """What was read, truncated and dropped, for one rank to print as plain text."""

    fingerprint: str
    """A hash of `train`: its tokens, loss masks and order. A resumed run must find the same."""


def load_data(config: DataConfig, tokenizer: Any, *, max_positions: int | None = None) -> Data:
    """Read, check and tokenise everything. Each rank calls this and gets the same result.

    `max_positions` is the longest sequence that the model takes, if it has such a limit.
    """
    notes: list[str] = []
    limit = _length_limit(config, max_positions, notes)
    # Both are opened first, so that a typo in data.eval does not wait for all of data.train.
    train_rows = _open("train", config, notes)
    eval_rows = _open("eval", config, notes) if config.eval else None

    train = _tokenise("train", train_rows, config, tokenizer, limit, notes)
    digests = train.digests()
    if eval_rows is None:
        kept, held = _hold_out(digests, notes)
        train, held_out, digests = train[kept], train[held], digests[kept]
    else:
        held_out = _tokenise("eval", eval_rows, config, tokenizer, limit, notes)
    held_out = held_out[: config.max_eval_examples]

    if seen := int(np.isin(held_out.digests(), digests).sum()):
        notes.append(f"eval: {seen:,} of {len(held_out):,} examples are also in the training set.")
    for role, examples in (("train", train), ("eval", held_out)):
        notes.append(f"{role}: {len(examples):,} examples, {examples.token_count:,} tokens.")
    fingerprint = f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests.tobytes()).hexdigest()[:32]}"
    return Data(train, held_out, list(dict.fromkeys(notes)), fingerprint)


def _length_limit(config: DataConfig, max_positions: int | None, notes: list[str]) -> int:
    if max_positions is None or config.max_length <= max_positions:
        return config.max_length
    if max_positions < 2:
        raise InputError(f"An example takes at least 2 positions; the model has {max_positions}.")
    notes.append(
        f"data.max_length is lowered from {config.max_length:,} to the model's "
        f"{max_positions:,} positions."
    )
    return max_positions


def _open(role: str, config: DataConfig, notes: list[str]) -> Iterator[Row]:
    """The rows of `data.train` or `data.eval`, once the first has been found usable."""
    source = getattr(config, role)
    if source is None:
        return (Row("Python's help topics", {"text": text}) for text in embedded_texts())
    rows = read_rows(source, SPLITS[role], lambda keys: bool(find_schema(keys, config)), notes)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{source} (data.{role}) holds no rows.")
    require_schema(first, config)
    return chain([first], rows)


def _tokenise(
    role: str, rows: Iterator[Row], config: DataConfig, tokenizer: Any, limit: int, notes: list[str]
) -> ExampleStore:
    source, first = getattr(config, role), next(rows)
    schema = require_schema(first, config if source else DataConfig())
    what = f"{source}: {schema.describe(first.values)}" if source else first.where
    notes.append(f"{role}: {what}.")

    formatter, encoder = RowFormatter(schema, tokenizer, notes), RowTokenizer(tokenizer)
    limiter = LengthLimiter(limit, encoder.bos)
    texts = map(formatter.format, chain([first], rows))
    examples = ExampleStore.pack(limiter.fit(encoder.encode(texts)))
    if not examples:
        raise InputError(f"{source} (data.{role}) has no usable row: {' '.join(limiter.report())}")
    notes += [f"{role}: {line}" for line in limiter.report()]
    return examples


def _hold_out(digests: np.ndarray, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and to hold out. Copies of a held-out example go in neither.

    The run's seed plays no part, so that runs with different seeds can be compared.
    """
    distinct = np.sort(np.unique(digests, return_index=True)[1])
    if len(distinct) < 2:
        raise InputError(
            "data.train has only one distinct example, so none can be held out. "
            "Give data.eval; it may be the same file."
        )
    count = min(max(round(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
    held = distinct[Order(len(distinct), seed=0).take(0, count)]
    kept = np.flatnonzero(~np.isin(digests, digests[held]))
    copies = len(digests) - len(kept) - count
    also = f", and {copies:,} copies of them are left out" if copies else ""
    notes.append(f"eval: data.eval is not set, so {count:,} training examples are held out{also}.")
    return kept, held
