"""The sources of `data.train` or `data.eval`, each with its own keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from scale_bema.data.config import DataConfig
from scale_bema.data.embedded import embedded_texts
from scale_bema.data.formatting import RowFormatter
from scale_bema.data.readers.source import read_rows
from scale_bema.data.rows import Row
from scale_bema.data.schema import find_schema, require_schema
from scale_bema.errors import InputError

SPLITS = {"train": ("train",), "eval": ("validation", "test")}
EMBEDDED = "Python's help topics"


class Source:
    """A file, glob or dataset whose first row has been found usable. None is the embedded text."""

    def __init__(
        self, role: str, name: str | None, config: DataConfig, tokenizer: Any, notes: list[str]
    ) -> None:
        self.name, self._role, self._notes = name, role, notes
        self._config = config if name else DataConfig()
        rows = self._read()
        with self.within_memory():
            first = next(rows, None)
        if first is None:
            raise InputError(f"{name} (data.{role}) holds no rows.")
        self.schema = require_schema(first, self._config)
        self.description = f"{name}: {self.schema.describe(first.values)}" if name else EMBEDDED
        self.rows = chain([first], rows)
        self.formatter = RowFormatter(self.schema, tokenizer, self._read)

    @contextmanager
    def within_memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise InputError(
                f"{self.name} does not fit in the memory that this process may use. JSON Lines "
                "with short rows take the least."
            ) from None

    def _read(self) -> Iterator[Row]:
        if self.name is None:
            return (Row(EMBEDDED, {"text": text}) for text in embedded_texts())
        return read_rows(self.name, SPLITS[self._role], self._is_header, self._notes)

    def _is_header(self, keys: list[str]) -> bool:
        return bool(find_schema(keys, self._config))


def open_sources(role: str, config: DataConfig, tokenizer: Any, notes: list[str]) -> list[Source]:
    given = getattr(config, role)
    names = given if isinstance(given, list) else [given]
    return [Source(role, name, config, tokenizer, notes) for name in names]
