"""The sources of `data.train` or `data.eval`, each with its own keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import embedded_texts
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.readers.source import Reader
from scale_bema.data.rows import Row
from scale_bema.data.schema import find_schema, require_schema
from scale_bema.errors import InputError

SPLITS = {"train": ("train",), "eval": ("validation", "test")}
EMBEDDED = "Python's help topics"


def open_reader(role: str, name: str) -> Reader:
    with within_memory(name):
        return Reader(name, SPLITS[role])


@contextmanager
def within_memory(name: str | None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{name} does not fit in the memory that this process may use. JSON Lines with short "
            "rows take the least."
        ) from None


class Source:
    """A file, glob or dataset whose first row has been found usable. None is the embedded text."""

    def __init__(
        self,
        role: str,
        reader: Reader | None,
        config: DataConfig,
        tokenizer: Any,
        max_length: int | None,
        pulse: Callable[[], None],
    ) -> None:
        self.name = name = reader.source if reader else None
        self.notes: list[str] = []
        self._reader, self._pulse = reader, pulse
        self._config = config if name else DataConfig()
        rows = self._read()
        with within_memory(name):
            first = next(rows, None)
        if first is None:
            raise InputError(f"{name} (data.{role}) holds no rows.")
        self.schema = require_schema(first, self._config)
        self.description = f"{name}: {self.schema.describe(first.values)}" if name else EMBEDDED
        self.formatter = RowFormatter(self.schema, tokenizer, self._read, max_length)
        self._rest: Iterator[Row] = chain([first], rows)
        self._position: int | None = 0

    def rows(self, start: int, count: int) -> Iterator[Row]:
        """Up to `count` rows. Going back, or going on after an error, starts the reading anew."""
        if self._position is None or start < self._position:
            self._rest, self._position = self._read(), 0
        skip, self._position = start - self._position, None
        yield from islice(self._rest, skip, skip + count)
        self._position = start + count

    def _read(self) -> Iterator[Row]:
        if self._reader is None:
            yield from (Row(EMBEDDED, {"text": text}) for text in embedded_texts())
            return
        for row in self._reader.rows(self._is_header, self.notes):
            self._pulse()
            yield row

    def _is_header(self, keys: list[str]) -> bool:
        return bool(find_schema(keys, self._config))
