"""Tokenises the sources of `data.train` or `data.eval`, and indexes the examples they give."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from typing import Any, TypedDict

import numpy as np

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import EMBEDDED, embedded_texts
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.readers.row_reader import RowReader, explain_memory_error
from scale_bema.data.rows import Row, find_schema, require_schema
from scale_bema.data.store import BYTES_PER_TOKEN, INDEX_ENTRY, as_uint64, describe, serialize
from scale_bema.data.tokenization import LengthLimit, RowTokenizer
from scale_bema.errors import InputError

# What can happen to a row. The user is told how many rows each of these applies to.
_LIMIT = "{limit:,} tokens (data.max_length)"
REMARKS = {
    "empty": "dropped for an empty text or response, or no assistant turn",
    "no prompt": "kept although the prompt is empty",  # Often the wrong column was chosen.
    "text arguments": "kept although a tool call's arguments are not JSON, and are learned as text",
    "split": f"split into examples of at most {_LIMIT}, losing nothing",
    "cut": f"truncated to {_LIMIT}, losing {{lost_tokens:,}} response tokens",
    "cut turns": f"truncated to {_LIMIT}, losing their later turns",
    "all prompt": f"dropped because the prompt alone fills {_LIMIT}",
}

ANSWER_ENTRY = np.dtype([("offset", "<i8"), ("digest", "<u8")])
"""An answer is a run of tokens with a loss. Its entry has the offset of its example and a hash of
all tokens up to its end. By that hash, `held_out` finds the same answer in another example."""

Places = dict[str, list[str]]
"""For each note that counts rows, the file and line of each of those rows."""


class EncodedRow(TypedDict):
    where: str
    examples: list[bytes]
    text_digest: int
    remarks: list[str]
    """Keys of `REMARKS`."""
    lost_tokens: int
    stop_tokens: list[str]
    """The tokens that end a turn under the chat templates used so far."""


class SourceEncoder:
    """Turns the rows of one source into examples. Without a reader, it reads the embedded text."""

    def __init__(
        self,
        role: str,
        reader: RowReader | None,
        config: DataConfig,
        tokenizer: Any,
        limit: LengthLimit,
    ) -> None:
        self.name = reader.source if reader else EMBEDDED
        self.notes: list[str] = []
        """The reader's guesses so far, such as which split or header line to use."""
        self.limit, self._reader = limit, reader
        self._config = config if reader else DataConfig()  # The embedded text has its own keys.
        with explain_memory_error(self.name):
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
            examples: list[bytes] = []
            remarks: set[str] = set()
            lost_tokens = 0
            for text, encoded in islice(tokenised, len(texts)):
                fitted = self.limit.fit(text, encoded, self._tokenizer.bos)
                examples += map(serialize, fitted.examples)
                lost_tokens += fitted.lost_tokens
                if fitted.remark:
                    remarks.add(fitted.remark)
                if fitted.examples:
                    remarks.update(text.remarks)
            yield EncodedRow(
                where=text.where,
                examples=examples,
                text_digest=as_uint64(hashlib.sha256(text.text.encode())) >> 1,  # Fits an int64.
                remarks=sorted(remarks),
                lost_tokens=lost_tokens,
                stop_tokens=self.formatter.stop_tokens,
            )


@dataclass
class Catalog:
    """All that is known about the examples of `data.train` or `data.eval`, except their tokens."""

    index: np.ndarray
    answers: np.ndarray
    sizes: list[int]
    """How many examples each source gave."""
    notes: list[str]
    stop_tokens: list[str]
    places: Places = field(default_factory=dict)


def build_catalog(
    role: str, sources: list[SourceEncoder], encode: Callable[[SourceEncoder], Iterable[EncodedRow]]
) -> Catalog:
    """Index what `encode` gives for each source. The caller keeps the examples' bytes, in order."""
    builder = _IndexBuilder()
    sizes, notes, stop_tokens = [], [], {}
    places: Places = {}
    for source in sources:
        first_example, rows, lost_tokens = builder.examples, 0, 0
        by_remark = defaultdict(list)
        with explain_memory_error(source.name):
            for row in encode(source):
                builder.add(row)
                rows += 1
                lost_tokens += row["lost_tokens"]
                stop_tokens.update(dict.fromkeys(row["stop_tokens"]))
                for remark in row["remarks"]:
                    by_remark[remark].append(row["where"])

        report = {}
        for remark, phrase in REMARKS.items():
            if found := by_remark[remark]:
                what = phrase.format(limit=source.limit.tokens, lost_tokens=lost_tokens)
                report[f"{len(found):,} of {rows:,} rows {what}; the first is {found[0]}."] = found
        if builder.examples == first_example:
            raise InputError(f"{source.name} (data.{role}) has no usable row: {' '.join(report)}")
        counted = {f"{role}: {line}": found for line, found in report.items()}
        sizes.append(builder.examples - first_example)
        notes += [f"{role}: {source.description}.", *dict.fromkeys(source.notes), *counted]
        places |= counted
    index = np.frombuffer(builder.index, INDEX_ENTRY)
    answers = np.frombuffer(builder.answers, ANSWER_ENTRY)
    return Catalog(index, answers, sizes, notes, list(stop_tokens), places)


class _IndexBuilder:
    """Collects entries as bytes: lists of tuples would take several times the memory."""

    def __init__(self) -> None:
        self.index, self.answers = bytearray(), bytearray()
        self.examples = self._offset = 0

    def add(self, row: EncodedRow) -> None:
        row_start, row_digest = self.examples, row["text_digest"]
        for stored in row["examples"]:
            length, loss_tokens, digest = describe(stored)
            if "split" in row["remarks"]:  # Each piece of a long text counts as a row of its own.
                row_start, row_digest = self.examples, digest
            entry = (self._offset, length, loss_tokens, digest, row_start, row_digest)
            self.index += np.array(entry, INDEX_ENTRY).tobytes()

            hasher, start = hashlib.sha256(), 0
            for answer in re.finditer(b"\1+", stored[-length:]):  # Runs of 1 in the loss mask.
                hasher.update(stored[4 * start : 4 * answer.end()])  # An id has 4 bytes.
                self.answers += np.array((self._offset, as_uint64(hasher)), ANSWER_ENTRY).tobytes()
                start = answer.end()
            self.examples += 1
            self._offset += BYTES_PER_TOKEN * length
