"""Rows from Parquet files and from Arrow, in which the `datasets` library keeps its tables."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from scale_bema.data.readers.expansion import ARROW_BATCH_ROWS, check_expansion
from scale_bema.data.rows import Row, date_text
from scale_bema.errors import InputError


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        check_expansion(path)
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from arrow_rows(file.iter_batches(ARROW_BATCH_ROWS, use_threads=False), str(path))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def arrow_rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        encoded = {field.name: field.type for field in batch.schema if _is_encoded(field.type)}
        for stored in batch.to_pylist():
            number += 1
            decoded = {key: _decode(stored[key], kind) for key, kind in encoded.items()}
            yield Row(f"{name}, row {number}", stored | decoded)


def _is_encoded(kind: Any) -> bool:
    return any(name in str(kind) for name in ("arrow.json", "timestamp[s]", "timestamp[ms]"))


def _decode(value: Any, kind: Any) -> Any:
    """`datasets` stores objects whose keys vary as JSON text, and text like a date as a time."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {field.name: _decode(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode(item, kind.value_type) for item in value]
    if str(kind) == "extension<arrow.json>":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):  # The library checks only a column's first cells.
            return value
    return date_text(value) if str(kind).startswith("timestamp") else value
