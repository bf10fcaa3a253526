"""A run's tokenised examples, and what is known about them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from scale_bema.data import held_out
from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import EMBEDDED
from scale_bema.data.order import Mixture, Order, whole_numbers
from scale_bema.data.readers.source import Reader
from scale_bema.data.sources import EncodedRow, Places, Source, Summary, open_reader, summarise
from scale_bema.data.store import Examples
from scale_bema.data.tokenization import LengthLimit
from scale_bema.errors import InputError

# JOINED data.examples:
# A run's tokenised examples, and what is known about them.

WEIGHTED = ", weights "
"""In a fingerprint, between the hash and the weights, if there are any."""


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
    """The same of `eval`."""

    held_out_rows: list[int]
    """Hashes of the rows that were taken from `data.train` for `eval`."""

    stop_ids: list[int]
    """The tokens with which `train` teaches the model to end a response."""

    source_sizes: list[int]
    """How many examples of `train` are from each source. They lie in the sources' order."""

    longest: int
    """The tokens of the longest example in `train`."""

    places: Callable[[], dict[str, list[str]]]
    """Gives, for each note that counts rows, where all of them are."""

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
        # A seed for each source, or a set and its translation would be shuffled alike.
        seeded = enumerate(self.source_sizes, start=seed * len(self.source_sizes))
        return Mixture([self.make_order(size, seed) for seed, size in seeded], self.weights)

    def weighted(self, config: DataConfig) -> Self:
        """With `config.weights`, which change no token, and so are no part of the cache."""
        if not isinstance(config.weights, list):
            return self
        weights, notes = whole_numbers(config.weights), list(self.notes)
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
        """Why it does not match the `stored` fingerprint."""
        before, now = (text.partition(WEIGHTED)[2] for text in (stored, self.fingerprint))
        if before == now:
            return "the tokenised training data differs"
        return f"data.weights was {before or 'not set'} and is now {now or 'not set'}"


# JOINED data.loader:
# The steps from the settings to a run's examples, which are the same with the cache or without.

Heartbeat = Callable[[], None]
"""Called often during long work. It may raise to stop that work."""


@dataclass
class Loader:
    config: DataConfig
    tokenizer: Any
    max_positions: int | None
    earlier: held_out.Earlier | None = None

    @cached_property
    def limit(self) -> LengthLimit:
        return LengthLimit(self.config.max_length, self.max_positions)

    @cached_property
    def readers(self) -> dict[str, list[Reader]]:
        """By role: "train" and, if it is set, "eval". The embedded text has none."""
        return {
            role: [open_reader(role, name, self.config) for name in names]
            for role, names in self.config.sources().items()
        }

    @cached_property
    def sources(self) -> dict[str, list[Source]]:
        """All are opened at once, so that a typo in data.eval does not wait for data.train."""
        settings = self.config, self.tokenizer, self.limit
        return {
            role: [Source(role, r, *settings) for r in readers] or [Source(role, None, *settings)]
            for role, readers in self.readers.items()
        }

    @cached_property
    def same_sources(self) -> bool:
        """Whether the user has asked to evaluate on the training data."""
        named = self.config.sources()
        files = {role: {Path(n).expanduser().resolve() for n in named[role]} for role in named}
        return files["train"] == files.get("eval")

    def load_in_memory(self, heartbeat: Heartbeat = lambda: None) -> Data:
        readers, summaries = {}, {}
        places: Places = {}
        for role in self.sources:
            readers[role], summaries[role], counted = self._tokenise(role, heartbeat)
            places |= counted
        split, facts = self.split(summaries)
        return Data(
            Examples(split.train, readers["train"]),
            Examples(split.eval, readers.get("eval", readers["train"])),
            places=lambda: places,
            **facts,
        )

    def _tokenise(self, role: str, heartbeat: Heartbeat) -> tuple[Callable, Summary, Places]:
        packed: list[bytes] = []

        def encode(source: Source) -> Iterator[EncodedRow]:
            for row in source.encode(source.rows()):
                heartbeat()
                packed.extend(row["examples"])
                yield row

        def read(entries: np.ndarray) -> list[bytes]:
            return [packed[number] for number in entries["number"]]

        return read, *summarise(role, self.sources[role], encode, self.limit.tokens)

    def split(self, summaries: dict[str, Summary]) -> tuple[held_out.Split, dict[str, Any]]:
        """The index of each side, and the fields of `Data` that are plain values."""
        whole = summaries["train"]
        split = held_out.split(
            whole, summaries.get("eval"), self.earlier, same_sources=self.same_sources
        )
        notes = [note for summary in summaries.values() for note in summary.notes] + split.notes
        available = len(split.eval)
        split = split._replace(eval=split.eval[: self.config.max_eval_examples])
        if len(split.eval) < available:
            notes.append(
                f"eval: cut to {len(split.eval):,} of {available:,} (data.max_eval_examples)."
            )
        for role, index in (("train", split.train), ("eval", split.eval)):
            notes.append(f"{role}: {len(index):,} examples, {index['length'].sum():,} tokens.")

        stops = list(dict.fromkeys([self.tokenizer.eos_token, *whole.stop_tokens]))
        source_starts = np.searchsorted(split.train["number"], np.cumsum([0, *whole.sizes]))
        return split, {
            "notes": list(dict.fromkeys(self._notes(summaries) + notes)),
            "fingerprint": held_out.fingerprint(split.train),
            "eval_fingerprint": held_out.fingerprint(split.eval),
            "held_out_rows": split.held_out_rows,
            "stop_ids": self.tokenizer.convert_tokens_to_ids(stops),
            "source_sizes": np.diff(source_starts).tolist(),
            "longest": int(split.train["length"].max()),
        }

    def _notes(self, summaries: dict[str, Summary]) -> list[str]:
        """On what the model and its tokenizer lack."""
        notes, given = [], self.config.max_length
        if given and given != self.limit.tokens:
            notes.append(
                f"data.max_length is lowered from {given:,} to the model's "
                f"{self.max_positions:,} positions."
            )
        has_chats = any(summary.stop_tokens for summary in summaries.values())
        if has_chats and not self.tokenizer.chat_template:
            notes.append(
                "The tokenizer has no chat template, so each turn is written as 'User: ...' or "
                "'Assistant: ...' on a new line, with EOS after the assistant's."
            )
        return notes
