"""`Data`, a run's tokenised examples, and `Loader`, which makes it from the settings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import EMBEDDED
from scale_bema.data.held_out import Earlier, Split, fingerprint, hold_out
from scale_bema.data.order import Mixture, Order, integer_ratio
from scale_bema.data.readers.row_reader import RowReader
from scale_bema.data.sources import Catalog, EncodedRow, Places, SourceEncoder, build_catalog
from scale_bema.data.store import Examples, byte_ranges
from scale_bema.data.tokenization import LengthLimit
from scale_bema.errors import InputError

WEIGHTED = ", weights "
"""In a fingerprint, this separates the hash from the sources' weights, if there are any."""

Heartbeat = Callable[[], None]
"""Called often while data is loaded. It may raise to stop the loading."""


@dataclass(frozen=True)
class Data:
    """A run's examples."""

    train: Examples
    eval: Examples

    notes: list[str]
    """What was read, truncated and dropped, for one rank to print as plain text."""

    fingerprint: str
    """A hash of `train`: its tokens, loss masks and order. A resumed run must find the same."""

    eval_fingerprint: str
    """The same hash of `eval`."""

    held_out_rows: list[int]
    """Hashes of the rows that were taken from `data.train` for `eval`."""

    stop_ids: list[int]
    """The tokens with which `train` teaches the model to end a response."""

    source_sizes: list[int]
    """How many examples of `train` are from each source. `train` is ordered by source."""

    longest: int
    """The length of the longest example in `train`."""

    places: Callable[[], Places]
    """Returns where the rows are that each note counts. The cache reads them only on this call."""

    make_order: Callable[[int, int], Order] = Order
    """Makes `Order(size, seed)`. With a token cache, each epoch's shuffle is kept there too."""

    weights: list[int] | None = None
    """The ratio in which the sources are drawn from. None if they are pooled."""

    @property
    def identity(self) -> tuple[str, str]:
        return self.fingerprint, self.eval_fingerprint

    def order(self, seed: int) -> Order | Mixture:
        """The order in which a run takes the examples of `train`."""
        if not self.weights:
            return self.make_order(len(self.train), seed)
        # Each source has its own seed. Otherwise sources of equal size, such as a set and its
        # translation, would be shuffled alike.
        seeded = enumerate(self.source_sizes, start=seed * len(self.source_sizes))
        return Mixture([self.make_order(size, seed) for seed, size in seeded], self.weights)

    def weighted(self, config: DataConfig) -> Self:
        """A copy with `config.weights` applied. Weights change no token, so they are not cached."""
        if not isinstance(config.weights, list):
            return self
        weights, notes = integer_ratio(config.weights), list(self.notes)
        names = config.sources()["train"] or [EMBEDDED]
        for name, size, weight in zip(names, self.source_sizes, weights, strict=True):
            if not size:
                raise InputError(
                    f"All examples of {name} are held out, so it cannot have a weight. Give "
                    "a data.eval that has other examples."
                )
            share = weight / sum(weights)
            notes.append(
                f"train: {name} gives {100 * share:.4g}% of the examples, so an epoch "
                f"goes {share * len(self.train) / size:,.2f} times through its {size:,}."
            )
        suffix = f"{WEIGHTED}{weights} on {self.source_sizes} examples"
        return replace(self, weights=weights, notes=notes, fingerprint=self.fingerprint + suffix)

    def change_since(self, stored: str) -> str:
        """Why this data does not match the `stored` fingerprint."""
        before, now = (text.partition(WEIGHTED)[2] for text in (stored, self.fingerprint))
        if before == now:
            return "the tokenised training data differs"
        return f"data.weights was {before or 'not set'} and is now {now or 'not set'}"


@dataclass
class Loader:
    """Makes `Data` from the settings, in steps that `cache.load_cached` uses too.

    A role is "train" or "eval". There is an "eval" role only if `data.eval` is set.
    """

    config: DataConfig
    tokenizer: Any
    max_positions: int | None
    earlier: Earlier | None = None

    @cached_property
    def limit(self) -> LengthLimit:
        return LengthLimit(self.config.max_length, self.max_positions)

    @cached_property
    def readers(self) -> dict[str, list[RowReader]]:
        """By role. Making a reader finds its files but reads no row, so a cache hit is quick."""
        return {
            role: [RowReader(name, role, self.config.encoding) for name in names]
            for role, names in self.config.sources().items()
        }

    @cached_property
    def encoders(self) -> dict[str, list[SourceEncoder]]:
        """By role. All are made at once, so that a wrong key in data.eval is reported early."""
        settings = self.config, self.tokenizer, self.limit
        return {
            role: [SourceEncoder(role, reader, *settings) for reader in readers]
            or [SourceEncoder(role, None, *settings)]
            for role, readers in self.readers.items()
        }

    @cached_property
    def same_sources(self) -> bool:
        """Whether the user has asked to evaluate on the training data."""
        named = self.config.sources()
        files = {role: {Path(n).expanduser().resolve() for n in named[role]} for role in named}
        return files["train"] == files.get("eval")

    def load_in_memory(self, heartbeat: Heartbeat = lambda: None) -> Data:
        """Tokenise everything in this process, without the cache."""
        tokens = {role: _TokensInMemory(heartbeat) for role in self.encoders}
        catalogs = {
            role: build_catalog(role, encoders, tokens[role].encode)
            for role, encoders in self.encoders.items()
        }
        places = {note: rows for each in catalogs.values() for note, rows in each.places.items()}
        split, fields = self.split(catalogs)
        return Data(
            Examples(split.train, tokens["train"].read),
            Examples(split.eval, tokens.get("eval", tokens["train"]).read),
            places=lambda: places,
            **fields,
        )

    def split(self, catalogs: dict[str, Catalog]) -> tuple[Split, dict[str, Any]]:
        """The training and held-out sets, and those fields of `Data` that JSON can store."""
        train = catalogs["train"]
        split = hold_out(train, catalogs.get("eval"), self.earlier, same_sources=self.same_sources)
        available = len(split.eval)
        split = split._replace(eval=split.eval[: self.config.max_eval_examples])

        notes = []
        if self.config.max_length and self.config.max_length != self.limit.tokens:
            notes.append(
                f"data.max_length is lowered from {self.config.max_length:,} to the model's "
                f"{self.max_positions:,} positions."
            )
        has_chats = any(catalog.stop_tokens for catalog in catalogs.values())
        if has_chats and not self.tokenizer.chat_template:
            notes.append(
                "The tokenizer has no chat template, so each turn is written as 'User: ...' or "
                "'Assistant: ...' on a new line, with EOS after the assistant's."
            )
        notes += [note for catalog in catalogs.values() for note in catalog.notes] + split.notes
        if len(split.eval) < available:
            notes.append(
                f"eval: cut to {len(split.eval):,} of {available:,} (data.max_eval_examples)."
            )
        for role, index in (("train", split.train), ("eval", split.eval)):
            notes.append(f"{role}: {len(index):,} examples, {index['length'].sum():,} tokens.")

        stops = list(dict.fromkeys([self.tokenizer.eos_token, *train.stop_tokens]))
        source_starts = np.searchsorted(split.train["row_start"], np.cumsum([0, *train.sizes]))
        return split, {
            "notes": list(dict.fromkeys(notes)),
            "fingerprint": fingerprint(split.train),
            "eval_fingerprint": fingerprint(split.eval),
            "held_out_rows": split.held_out_rows,
            "stop_ids": self.tokenizer.convert_tokens_to_ids(stops),
            "source_sizes": np.diff(source_starts).tolist(),
            "longest": int(split.train["length"].max()),
        }


class _TokensInMemory:
    """Keeps the bytes of the examples that it encodes, as the cache's token file would."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._bytes = heartbeat, bytearray()

    def encode(self, source: SourceEncoder) -> Iterator[EncodedRow]:
        for row in source.encode(source.rows()):
            self._heartbeat()
            self._bytes += b"".join(row["examples"])
            yield row

    def read(self, entries: np.ndarray) -> list[bytes]:
        return [bytes(self._bytes[start : start + size]) for start, size in byte_ranges(entries)]
