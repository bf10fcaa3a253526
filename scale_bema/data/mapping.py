"""Tokenises rows for the cache with `Dataset.map`, in several processes.

The rows are taken a part at a time, and each finished part is a file. So a job that is killed
loses at most one part.
"""

import hashlib
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import multiprocess

from scale_bema.data.rows import Row
from scale_bema.data.sources import EncodedRow, SourceEncoder

FIRST_PART_BYTES, MAX_PART_BYTES = 1 << 20, 64 << 20
"""Parts double in size, so that a mistake in the first rows shows at once."""
BYTES_PER_WORKER, MAX_WORKERS = 1 << 18, 32

_STRINGS = datasets.List(datasets.Value("string"))
FEATURES = datasets.Features(
    where=datasets.Value("large_binary"),  # A file's name need not be valid UTF-8.
    examples=datasets.List(datasets.Value("large_binary")),
    text_digest=datasets.Value("int64"),
    remarks=_STRINGS,
    lost_tokens=datasets.Value("int64"),
    stop_tokens=_STRINGS,
)

# The part in progress. Forked workers inherit this global, whereas `map` would pickle the rows
# and the tokenizer for each of them.
_part: tuple[SourceEncoder, list[Row]]


class Mapper:
    """Changes global settings of `datasets`, and so must run in a process of its own."""

    def __init__(self, work: Path) -> None:
        """Parts that an earlier launch has left in `work` are not made again."""
        self._work = work
        self._parts: list[datasets.Dataset] = []
        datasets.disable_progress_bars()
        multiprocess.set_start_method("fork", force=True)

    def encode(self, source: SourceEncoder) -> Iterator[EncodedRow]:
        for rows, digest, size in _parts(source):
            part = self._map(source, rows, digest, size)
            self._parts.append(part)
            for batch in part.with_format("arrow").iter(1000):
                for row in batch.to_pylist():
                    yield row | {"where": os.fsdecode(row["where"])}

    def write_tokens(self, path: Path) -> None:
        """Write the bytes of all examples so far to one file, end to end."""
        with path.open("wb") as file:
            for part in self._parts:
                for batch in part.select_columns("examples").with_format("arrow").iter(1000):
                    file.writelines(chain.from_iterable(batch["examples"].to_pylist()))

    def _map(
        self, source: SourceEncoder, rows: list[Row], digest: str, size: int
    ) -> datasets.Dataset:
        global _part
        _part = source, rows
        workers = min(_cores(), MAX_WORKERS, size // BYTES_PER_WORKER, len(rows))
        if workers > 1 and any(map(source.formatter.needs_normal_form, rows)):
            # Computed before the fork. Otherwise each worker would read the whole source for it.
            _ = source.formatter.normal_form
        (self._work / digest).mkdir(exist_ok=True)
        part = datasets.Dataset.from_dict({"number": range(len(rows))}).map(
            _encode,
            batched=True,
            input_columns="number",
            remove_columns="number",
            features=FEATURES,
            num_proc=workers if workers > 1 else None,
            cache_file_name=str(self._work / digest / "part.arrow"),
            load_from_cache_file=True,
            new_fingerprint=digest,
        )
        if len(part) != len(rows):
            raise OSError(f"{self._work / digest} is cut short")
        return part


def _encode(numbers: list[int]) -> dict[str, list[Any]]:
    source, rows = _part
    encoded = source.encode(rows[number] for number in numbers)
    stored = [row | {"where": os.fsencode(row["where"])} for row in encoded]
    return {name: [row[name] for row in stored] for name in FEATURES}


def _parts(source: SourceEncoder) -> Iterator[tuple[list[Row], str, int]]:
    """Each part's rows, a hash that names its file, and its size in bytes."""
    rows, limit = source.rows(), FIRST_PART_BYTES
    while True:
        part, digest, size = [], hashlib.sha256(), 0
        for row in rows:
            text = repr((row.where, row.values)).encode()
            part.append(row)
            digest.update(text)
            size += len(text)
            if size >= limit:
                break
        if not part:
            return
        yield part, digest.hexdigest()[:32], size
        limit = min(2 * limit, MAX_PART_BYTES)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
