"""From the settings to tokenised training and held-out examples."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scale_bema.batches import Example
from scale_bema.data.config import DataConfig
from scale_bema.data.order import Order
from scale_bema.data.sources import Source, open_sources
from scale_bema.data.store import Encoded, ExampleStore
from scale_bema.data.tokenization import RowTokenizer
from scale_bema.data.truncation import LengthLimiter
from scale_bema.errors import InputError

HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 500
FINGERPRINT_VERSION = 1
ENCODING = 2
"""The version of how rows become tokens. `resume` takes up runs that began with the first."""


@dataclass(frozen=True)
class Data:
    """A run's examples."""

    train: Sequence[Example]
    eval: Sequence[Example]

    notes: list[str]
    """What was read, truncated and dropped, for one rank to print as plain text."""

    fingerprint: str
    """A hash of `train`: its tokens, loss masks and order. A resumed run must find the same."""

    stop_ids: list[int] = field(default_factory=list)
    """The tokens with which `train` teaches the model to end a response."""

    places: dict[str, list[str]] = field(default_factory=dict)
    """For each note that counts rows, where all of them are."""

    encoding: int = ENCODING
    """The encoding that decided which rows are trained on and which are held out."""

    first_fingerprint: str | None = None
    """What the first encoding makes of `train`, if a run that began with it is resumed."""

    def matches(self, stored: str) -> bool:
        """Whether a checkpoint with the `stored` fingerprint was trained on this data."""
        return stored in (self.fingerprint, self.first_fingerprint)


def load_data(config: DataConfig, tokenizer: Any, *, max_positions: int | None = None) -> Data:
    """Read, check and tokenise everything. Each rank calls this and gets the same result.

    `max_positions` is the longest sequence that the model takes, if it has such a limit.
    """
    loader = Loader(config, tokenizer, max_positions)
    train = loader.tokenise("train")
    if config.eval:
        return loader.finish(train, loader.tokenise("eval"))
    kept, held = hold_out(train.digests(), loader.notes)
    return loader.finish(train[kept], train[held])


class Loader:
    """Tokenises the sources, and gathers the notes on them."""

    def __init__(self, config: DataConfig, tokenizer: Any, max_positions: int | None) -> None:
        self.notes: list[str] = []
        self._places: dict[str, list[str]] = {}
        self._config, self._tokenizer = config, tokenizer
        self._limit = _length_limit(config, max_positions, self.notes)
        # All are opened first, so that a typo in data.eval does not wait for all of data.train.
        roles = ("train", "eval") if config.eval else ("train",)
        self._sources = {role: open_sources(role, config, tokenizer, self.notes) for role in roles}
        self._encoder = RowTokenizer(tokenizer)

    def tokenise(self, role: str) -> ExampleStore:
        """The examples of all sources of `data.train` or `data.eval`, one source after another."""
        sources = self._sources[role]
        return ExampleStore.pack(each for source in sources for each in self._read(role, source))

    def finish(self, train: ExampleStore, held_out: ExampleStore) -> Data:
        notes, digests = self.notes, train.digests()
        available, held_out = len(held_out), held_out[: self._config.max_eval_examples]
        if len(held_out) < available:
            notes.append(
                f"eval: cut to {len(held_out):,} of {available:,} (data.max_eval_examples)."
            )
        if seen := int(np.isin(held_out.digests(), digests).sum()):
            notes.append(
                f"eval: {seen:,} of {len(held_out):,} examples are also in the training set."
            )
        for role, examples in (("train", train), ("eval", held_out)):
            notes.append(f"{role}: {len(examples):,} examples, {examples.token_count:,} tokens.")
        chats = [chat for each in self._sources["train"] for chat in each.formatter.chats.values()]
        stops = [self._tokenizer.eos_token, *(t for chat in chats for t in chat.ends.stop_tokens)]
        stop_ids = self._tokenizer.convert_tokens_to_ids(list(dict.fromkeys(stops)))
        notes = list(dict.fromkeys(notes))
        return Data(train, held_out, notes, fingerprint(digests), stop_ids, self._places)

    def _read(self, role: str, source: Source) -> Iterator[Encoded]:
        self.notes.append(f"{role}: {source.description}.")
        limiter, count = LengthLimiter(self._limit, self._encoder.bos), 0
        with source.within_memory():
            for example in self._examples(role, source, limiter):
                count += 1
                yield example
        report = limiter.report()
        if not count:
            raise InputError(f"{source.name} (data.{role}) has no usable row: {' '.join(report)}")
        if any(chat.is_fallback for chat in source.formatter.chats.values()):
            self.notes.append(
                "The tokenizer has no chat template, so each turn is written as 'User: ...' or "
                "'Assistant: ...' on a new line, with EOS after the assistant's."
            )
        for line, places in report.items():
            self.notes.append(f"{role}: {line}")
            self._places[self.notes[-1]] = places

    def _examples(self, role: str, source: Source, limiter: LengthLimiter) -> Iterator[Encoded]:
        for text, encoded in self._encoder.encode(map(source.formatter.format, source.rows)):
            yield from limiter.fit(text, encoded)


def fingerprint(digests: np.ndarray) -> str:
    return f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests.tobytes()).hexdigest()[:32]}"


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


def hold_out(digests: np.ndarray, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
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
