"""Data files: opening them as text, refusing decompression bombs, and telling if they changed."""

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

JSON_LINES, CSV, TEXT = (".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt", ".text")
TEXT_FORMATS = (*JSON_LINES, ".json", *CSV, *TEXT)
COMPRESSIONS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BOM = "\ufeff"
ENCODING_ADVICE = "Save it as UTF-8, or name its encoding, as in --data.encoding cp1252 or utf-16."

# A decoding error does not say on which line it is. To find that line, the file is read again with
# an error handler that writes a lone surrogate, which valid input never decodes to.
UNDECODABLE = "\ud800"
codecs.register_error("scale_bema.mark", lambda error: (UNDECODABLE, getattr(error, "end", 0)))

# The highest compression ratios that are accepted. Prose has about 4. Rows that all repeat one long
# prompt have much more, especially in formats whose window is larger than gzip's 32 kB.
MAX_RATIOS = {".gz": 150, ".zip": 150, ".bz2": 1000, ".xz": 1000, ".parquet": 1000}
FREE_BYTES, FREE_LINES = 64 << 20, 1_000_000
"""A file that unpacks to no more than this is accepted at any ratio."""
ARROW_BATCH_ROWS = 64
"""Small, since each row may have up to `MAX_ROW_CHARACTERS`."""

CLOCK_TICK = 2.0
"""The resolution of the coarsest file system's timestamps, in seconds."""


def format_of(path: Path) -> str:
    """The suffix that tells the format: `.jsonl` for both `a.jsonl` and `a.jsonl.gz`."""
    compressed = path.suffix.lower() in COMPRESSIONS
    return Path(path.stem if compressed else path.name).suffix.lower()


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Decompressed and strictly decoded. Every line ending is read as a newline."""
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
        # On every line, since files joined with `cat` keep their byte order marks.
        yield number, line.removeprefix(BOM)


def check_expansion(path: Path) -> None:
    """Refuse a small file that would unpack to far more than any real data does.

    This unpacks the file once and keeps nothing, which is quick compared with tokenising it.
    """
    if not (ratio := MAX_RATIOS.get(path.suffix.lower())):
        return
    for packed, unpacked, lines in _running_sizes(path):
        if unpacked > ratio * packed and (unpacked > FREE_BYTES or lines > FREE_LINES):
            raise InputError(
                f"{path} unpacks to over {ratio:,} times its size, which is the limit. If that is "
                "really its data, save it as uncompressed JSON Lines."
            )


def _running_sizes(path: Path) -> Iterator[tuple[int, int, int]]:
    """Running totals: the file's bytes, the bytes they unpack to, and the lines or rows."""
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path) as table:
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
            rows = table.metadata.num_rows
            yield size, sum(c.total_uncompressed_size + 8 * c.num_values for c in chunks), rows
            # The metadata counts a repeated value only once, so the rows are measured too.
            unpacked = 0
            for batch in table.iter_batches(ARROW_BATCH_ROWS, use_threads=False):
                unpacked += batch.nbytes
                yield size, unpacked, rows
    elif suffix == ".zip":  # Only in a dataset's folder.
        with zipfile.ZipFile(path) as archive:
            yield size, sum(member.file_size for member in archive.infolist()), 0
    else:
        with path.open("rb") as packed, COMPRESSIONS[suffix](packed) as file:
            lines = 0
            while block := file.read(1 << 20):
                lines += max(block.count(b"\n"), block.count(b"\r"))
                yield packed.tell(), file.tell(), lines


class Stamp(NamedTuple):
    digest: str
    settled: bool
    """False while a file is so new that another write might not change its timestamps."""


def stamp(files: list[Path]) -> Stamp:
    """A hash that changes when the files do, without reading them.

    It includes the ctime, because a program can put a file's size and mtime back after an edit.
    """
    facts, settled = [], True
    for path in files:
        with path.open("rb") as file:  # NFS answers a plain `stat` from the client's cache.
            stat = os.fstat(file.fileno())
        facts.append(
            (path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        )
        settled &= abs(time.time() - stat.st_ctime) > CLOCK_TICK
    return Stamp(hashlib.sha256(ascii(facts).encode()).hexdigest()[:32], settled)
