"""Tokenises rows with `Dataset.map`, a part at a time, so that a kill loses one part at most."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import multiprocess
import pyarrow
import pyarrow.compute

from scale_bema.data.rows import Row
from scale_bema.data.sources import EncodedRow, Source

FIRST_PART_BYTES, MAX_PART_BYTES = 1 << 20, 64 << 20
"""Parts double in size, so that a mistake in the first rows shows at once."""
BYTES_PER_WORKER, MAX_WORKERS = 1 << 18, 32
RECORD_BATCH_BYTES = 64 << 20
"""Large, since to open an Arrow file is to visit each of its record batches."""

_STRINGS = datasets.List(datasets.Value("string"))
FEATURES = datasets.Features(
    where=datasets.Value("large_binary"),  # A file's name need not be valid UTF-8.
    examples=datasets.List(datasets.Value("large_binary")),
    text_digest=datasets.Value("int64"),
    remarks=_STRINGS,
    lost_tokens=datasets.Value("int64"),
    stop_tokens=_STRINGS,
)

# Workers inherit the part by the fork. `map` would pickle its rows and the tokenizer for each.
_part: tuple[Source, list[Row]]


class Mapper:
    """It changes global settings of `datasets`, and so needs a process of its own."""

    def __init__(self, work: Path) -> None:
        """Parts that an earlier launch has left in `work` are not made again."""
        self._work = work
        self._parts: list[datasets.Dataset] = []
        datasets.disable_progress_bars()
        multiprocess.set_start_method("fork", force=True)

    def encode(self, source: Source) -> Iterator[EncodedRow]:
        for rows, digest, size in _parts(source):
            part = self._map(source, rows, digest, size)
            self._parts.append(part)
            for batch in part.with_format("arrow").iter(1000):
                for row in batch.to_pylist():
                    yield row | {"where": os.fsdecode(row["where"])}

    def join(self, path: Path) -> None:
        """Write all examples so far to one Arrow file, with a row for each."""
        rows = datasets.concatenate_datasets(self._parts).select_columns("examples")
        rows.with_format("arrow").map(
            lambda batch: pyarrow.table({"packed": pyarrow.compute.list_flatten(batch[0])}),
            batched=True,
            batch_size=len(rows) * RECORD_BATCH_BYTES // rows.data.nbytes + 1,
            writer_batch_size=RECORD_BATCH_BYTES,
            remove_columns="examples",
            cache_file_name=str(path),
            new_fingerprint="joined",
        )

    def _map(self, source: Source, rows: list[Row], digest: str, size: int) -> datasets.Dataset:
        global _part
        _part = source, rows
        workers = min(_cores(), MAX_WORKERS, size // BYTES_PER_WORKER, len(rows))
        if workers > 1 and any(map(source.formatter.needs_normal_form, rows)):
            _ = source.formatter.normal_form  # Or each worker would read all of the source for it.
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


def _parts(source: Source) -> Iterator[tuple[list[Row], str, int]]:
    """Consecutive rows, with a hash of them and their size."""
    rows, most = source.rows(), FIRST_PART_BYTES
    while True:
        part, digest, size = [], hashlib.sha256(), 0
        for row in rows:
            text = repr((row.where, row.values)).encode()
            part.append(row)
            digest.update(text)
            size += len(text)
            if size >= most:
                break
        if not part:
            return
        yield part, digest.hexdigest()[:32], size
        most = min(2 * most, MAX_PART_BYTES)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
