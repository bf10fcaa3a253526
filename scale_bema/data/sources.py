"""One source of `data.train` or `data.eval`, and how its rows become examples."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, tee
from typing import Any, TypedDict

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import EMBEDDED, embedded_texts
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.readers.source import Reader
from scale_bema.data.rows import Row
from scale_bema.data.schema import find_schema, require_schema
from scale_bema.data.store import Encoded, as_number, pack
from scale_bema.data.tokenization import RowText, RowTokenizer
from scale_bema.data.truncation import LengthLimit
from scale_bema.errors import InputError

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
