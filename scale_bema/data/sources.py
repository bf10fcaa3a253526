"""One source of `data.train` or `data.eval`, and how its rows become examples."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from typing import Any, TypedDict

import numpy as np

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import EMBEDDED, embedded_texts
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.readers.source import Reader
from scale_bema.data.rows import Row, find_schema, require_schema
from scale_bema.data.store import ENTRY, Encoded, answer_digests, as_number, describe, pack
from scale_bema.data.tokenization import LengthLimit, RowText, RowTokenizer
from scale_bema.errors import InputError

# JOINED data.sources:
# One source of `data.train` or `data.eval`, and how its rows become examples.

SPLITS = {"train": ("train",), "eval": ("validation", "test")}


class EncodedRow(TypedDict):
    where: str
    examples: list[bytes]
    text_digest: int
    """A hash of its text, by which it is recognised at another length."""
    remarks: list[str]
    """What the user is told about it, as keys of `summary.REMARKS`."""
    lost_tokens: int
    stop_tokens: list[str]
    """Those that end a turn under the chat templates used so far."""


def open_reader(role: str, name: str, config: DataConfig) -> Reader:
    with within_memory(name):
        return Reader(name, SPLITS[role], config.encoding)


@contextmanager
def within_memory(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{name} does not fit in the memory that this process may use. JSON Lines with short "
            "rows take the least."
        ) from None


class Source:
    """A file, glob or dataset whose first row is usable. With no reader, the embedded text."""

    def __init__(
        self,
        role: str,
        reader: Reader | None,
        config: DataConfig,
        tokenizer: Any,
        limit: LengthLimit,
    ) -> None:
        self.name = reader.source if reader else EMBEDDED
        self.notes: list[str] = []
        """What the reader has had to assume so far."""
        self._reader, self._limit = reader, limit
        self._config = config if reader else DataConfig()
        with within_memory(self.name):
            first = next(self.rows(), None)
        if first is None:
            raise InputError(f"{self.name} (data.{role}) holds no rows.")
        schema = require_schema(first, self._config)
        self.description = f"{self.name}: {schema.describe(first.values)}" if reader else EMBEDDED
        self.formatter = RowFormatter(schema, tokenizer, self.rows, limit.tokens)
        self._tokenizer = RowTokenizer(tokenizer)

    def rows(self) -> Iterator[Row]:
        if self._reader is None:
            return (Row(EMBEDDED, {"text": text}) for text in embedded_texts())
        return self._reader.rows(lambda keys: bool(find_schema(keys, self._config)), self.notes)

    def encode(self, rows: Iterable[Row]) -> Iterator[EncodedRow]:
        # A row may give several texts, and the tokenizer takes the texts of many rows at once.
        formatted, read_ahead = tee(map(self.formatter.format, rows))
        tokenised = self._tokenizer.encode(chain.from_iterable(read_ahead))
        for texts in formatted:
            yield self._fit(list(islice(tokenised, len(texts))))

    def _fit(self, texts: list[tuple[RowText, Encoded]]) -> EncodedRow:
        examples: list[bytes] = []
        remarks: set[str] = set()
        lost_tokens = 0
        for text, encoded in texts:
            fitted = self._limit.fit(text, encoded, self._tokenizer.bos)
            examples += map(pack, fitted.examples)
            lost_tokens += fitted.lost_tokens
            if fitted.remark:
                remarks.add(fitted.remark)
            if fitted.examples:
                remarks.update(text.remarks)
        return EncodedRow(
            where=text.where,
            examples=examples,
            text_digest=as_number(hashlib.sha256(text.text.encode())) >> 1,  # To fit an int64.
            remarks=sorted(remarks),
            lost_tokens=lost_tokens,
            stop_tokens=self.formatter.stop_tokens,
        )


# JOINED data.summary:
# One pass over the tokenised rows, which gives their index and the notes for the user.

LIMIT = "{limit:,} tokens (data.max_length)"
REMARKS = {
    "empty": "dropped for an empty text or response, or no assistant turn",
    "no prompt": "kept although the prompt is empty",  # Often the wrong column was chosen.
    "text arguments": "kept although a tool call's arguments are not JSON, and are learned as text",
    "split": f"split into examples of at most {LIMIT}, losing nothing",
    "cut": f"truncated to {LIMIT}, losing {{lost_tokens:,}} response tokens",
    "cut turns": f"truncated to {LIMIT}, losing their later turns",
    "all prompt": f"dropped because the prompt alone fills {LIMIT}",
}
Places = dict[str, list[str]]

ORIGIN = np.dtype([("row", "<u8"), ("text_digest", "<u8")])
"""An example's row, by the number of its first example. A piece of plain text counts as a row."""
ANSWER = np.dtype([("number", "<u8"), ("digest", "<u8")])
"""An example's number, and one of its `answer_digests`."""
ARRAYS = {"index": ENTRY, "origins": ORIGIN, "answers": ANSWER}


@dataclass
class Summary:
    """What was found in the sources of `data.train`, or in those of `data.eval`."""

    index: np.ndarray
    origins: np.ndarray
    answers: np.ndarray
    sizes: list[int] = field(default_factory=list)
    """The examples of each source."""
    notes: list[str] = field(default_factory=list)
    stop_tokens: list[str] = field(default_factory=list)


def summarise(
    role: str,
    sources: list[Source],
    encode: Callable[[Source], Iterable[EncodedRow]],
    limit: int | None,
) -> tuple[Summary, Places]:
    """Also returns, for each note that counts rows, where all of them are."""
    summary = Summary(np.empty(0, ENTRY), np.empty(0, ORIGIN), np.empty(0, ANSWER))
    places: Places = {}
    for source in sources:
        tally = _Tally(first_number=len(summary.index))
        with within_memory(source.name):
            index = np.fromiter(chain.from_iterable(map(tally.add, encode(source))), ENTRY)
        report = tally.report(limit or 0)
        if not len(index):
            raise InputError(f"{source.name} (data.{role}) has no usable row: {' '.join(report)}")
        counted = {f"{role}: {line}": rows for line, rows in report.items()}
        places |= counted
        summary.index = np.concatenate([summary.index, index])
        summary.origins = np.concatenate([summary.origins, np.frombuffer(tally.origins, ORIGIN)])
        summary.answers = np.concatenate([summary.answers, np.frombuffer(tally.answers, ANSWER)])
        summary.sizes.append(len(index))
        summary.notes += [f"{role}: {source.description}.", *dict.fromkeys(source.notes), *counted]
        summary.stop_tokens += tally.stop_tokens
    return summary, places


class _Tally:
    """Counts what happened to the rows of one source."""

    def __init__(self, first_number: int) -> None:
        self._next_number = first_number
        self._rows = self._lost_tokens = 0
        self.origins, self.answers = array("Q"), array("Q")
        self.places: Places = defaultdict(list)
        self.stop_tokens: dict[str, None] = {}

    def add(self, row: EncodedRow) -> list[tuple[int, int, int, int]]:
        """Returns the index entries of the row's examples."""
        self._rows += 1
        self._lost_tokens += row["lost_tokens"]
        self.stop_tokens |= dict.fromkeys(row["stop_tokens"])
        for remark in row["remarks"]:
            self.places[remark].append(row["where"])
        entries, first = [], self._next_number
        for number, packed in enumerate(row["examples"], first):
            length, loss_tokens, digest = describe(packed)
            entries.append((number, length, loss_tokens, digest))
            is_piece = "split" in row["remarks"]
            self.origins.extend((number, digest) if is_piece else (first, row["text_digest"]))
            for answer in answer_digests(packed):
                self.answers.extend((number, answer))
        self._next_number += len(entries)
        return entries

    def report(self, limit: int) -> Places:
        """A sentence for each thing that happened to rows, with the places of those rows."""
        report = {}
        for remark, phrase in REMARKS.items():
            if places := self.places[remark]:
                what = phrase.format(limit=limit, lost_tokens=self._lost_tokens)
                count = f"{len(places):,} of {self._rows:,} rows"
                report[f"{count} {what}; the first is {places[0]}."] = places
        return report
