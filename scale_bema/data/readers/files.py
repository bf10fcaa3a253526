"""Tells whether files have changed, without reading them."""

import bz2
import codecs
import gzip
import hashlib
import lzma
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from scale_bema.data.rows import MAX_ROW_CHARACTERS, too_long
from scale_bema.errors import InputError

# JOINED data.readers.expansion:
# Refuses a small file that would unpack to far more than any real data does.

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


# JOINED data.readers.decoding:
# Text files, decompressed and strictly decoded.

JSON_LINES, CSV, TEXT = (".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt", ".text")
TEXT_FORMATS = (*JSON_LINES, ".json", *CSV, *TEXT)
BOM = "\ufeff"
ENCODING_ADVICE = "Save it as UTF-8, or name its encoding, as in --data.encoding cp1252 or utf-16."

# A strict read does not say on which line it failed. So a second one marks the place, with half a
# character, which no decoder gives.
UNDECODABLE = "\ud800"
codecs.register_error("scale_bema.mark", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def format_of(path: Path) -> str:
    """The suffix, or the one before that of a compression."""
    compressed = path.suffix.lower() in COMPRESSIONS
    return Path(path.stem if compressed else path.name).suffix.lower()


def check_text(path: Path, encoding: str) -> None:
    with open_text(path, encoding) as file:
        while file.read(1 << 20):
            pass


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Every line ending is read as a newline."""
    check_expansion(path)
    opener = COMPRESSIONS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        with opener(path, "rt", encoding=encoding, errors="scale_bema.mark") as file:
            number = next(n for n, line in enumerate(file, 1) if UNDECODABLE in line)
        raise InputError(
            f"{path}, line {number}: the byte {error.object[error.start]:#04x} is not {encoding}. "
            f"{ENCODING_ADVICE}"
        ) from None


def numbered_lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        # On any line, since files joined with `cat` keep their marks.
        yield number, line.removeprefix(BOM)


# JOINED data.readers.stamp:
# Tells whether files have changed, without reading them.

CLOCK_TICK = 2.0
"""Seconds between two values of the coarsest file system's clock."""


class Stamp(NamedTuple):
    digest: str
    settled: bool
    """False while a file is so new that another write might leave its times as they are."""


def stamp(files: list[Path]) -> Stamp:
    """A program can put a file's size and mtime back after an edit, but not its ctime."""
    facts, settled = [], True
    for path in files:
        with path.open("rb") as file:  # NFS answers a plain `stat` from the client's memory.
            stat = os.fstat(file.fileno())
        facts.append(
            (path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        )
        settled &= abs(time.time() - stat.st_ctime) > CLOCK_TICK
    return Stamp(hashlib.sha256(ascii(facts).encode()).hexdigest()[:32], settled)
