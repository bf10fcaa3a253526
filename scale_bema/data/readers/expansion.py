"""Refuses a small file that would unpack to far more than any real data does."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from scale_bema.errors import InputError

COMPRESSIONS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FREE_BYTES, FREE_LINES = 64 << 20, 1_000_000
"""What any file may unpack to, whatever its ratio."""
# Prose packs to about a quarter. Rows that all repeat one long prompt pack much better, and best
# in the formats that look further back than gzip's 32 kB.
MAX_RATIOS = {".gz": 150, ".zip": 150, ".bz2": 1000, ".xz": 1000, ".parquet": 1000}
ARROW_BATCH_ROWS = 64
"""Few, since each row may be as long as the limit allows."""


def check_expansion(path: Path) -> None:
    """Unpacks the file once and keeps nothing, which is quick beside tokenising it."""
    if not (ratio := MAX_RATIOS.get(path.suffix.lower())):
        return
    for packed, unpacked, lines in _sizes(path):
        if unpacked > ratio * packed and (unpacked > FREE_BYTES or lines > FREE_LINES):
            raise InputError(
                f"{path} unpacks to over {ratio:,} times its size, which is the limit. If that is "
                "really its data, save it as uncompressed JSON Lines."
            )


def _sizes(path: Path) -> Iterator[tuple[int, int, int]]:
    """The bytes read so far, and the bytes and the lines or rows that they hold."""
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix == ".parquet":
        yield from ((size, unpacked, rows) for unpacked, rows in _parquet_sizes(path))
    elif suffix == ".zip":  # Only in a dataset's folder.
        with zipfile.ZipFile(path) as archive:
            yield size, sum(member.file_size for member in archive.infolist()), 0
    else:
        with path.open("rb") as packed, COMPRESSIONS[suffix](packed) as file:
            lines = 0
            while block := file.read(1 << 20):
                lines += max(block.count(b"\n"), block.count(b"\r"))
                yield packed.tell(), file.tell(), lines


def _parquet_sizes(path: Path) -> Iterator[tuple[int, int]]:
    """First by the metadata, then by reading: the metadata counts a repeated value only once."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        rows = file.metadata.num_rows
        yield sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks), rows
        size = 0
        for batch in file.iter_batches(ARROW_BATCH_ROWS, use_threads=False):
            size += batch.nbytes
            yield size, rows
