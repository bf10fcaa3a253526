"""Refuses a small file that would unpack to far more than any real data does."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from scale_bema.errors import InputError

COMPRESSIONS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FREE_BYTES = 128 << 20
"""What any file may unpack to."""
# Prose packs to about a quarter. Rows that all repeat one long prompt pack much better, and best
# in the formats that look further back than gzip's 32 kB.
MAX_RATIOS = {".gz": 150, ".zip": 150, ".bz2": 1000, ".xz": 1000, ".parquet": 1000}
ARROW_BATCH_ROWS = 64
"""Few, since each row may be as long as the limit allows."""


def check_expansion(path: Path) -> None:
    """Unpacks the file once and keeps nothing, which is quick beside tokenising it."""
    if not (ratio := MAX_RATIOS.get(path.suffix.lower())):
        return
    for packed, unpacked in _sizes(path):
        if unpacked > max(FREE_BYTES, ratio * packed):
            raise InputError(
                f"{path} unpacks to over {FREE_BYTES >> 20} MiB and over {ratio:,} times its size. "
                "If that is really its data, save it as uncompressed JSON Lines."
            )


def _sizes(path: Path) -> Iterator[tuple[int, int]]:
    """The bytes read and the bytes unpacked so far."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from ((path.stat().st_size, size) for size in _parquet_sizes(path))
    elif suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            yield path.stat().st_size, sum(member.file_size for member in archive.infolist())
    else:
        with path.open("rb") as packed, COMPRESSIONS[suffix](packed) as file:
            while file.read(1 << 20):
                yield packed.tell(), file.tell()


def _parquet_sizes(path: Path) -> Iterator[int]:
    """First by the metadata, then by reading: the metadata counts a repeated value only once."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        yield sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks)
        size = 0
        for batch in file.iter_batches(ARROW_BATCH_ROWS, use_threads=False):
            size += batch.nbytes
            yield size
