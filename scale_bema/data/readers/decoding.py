"""Text files in the encodings and line endings that editors and spreadsheets save."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from scale_bema.data.rows import MAX_ROW_CHARACTERS, too_long
from scale_bema.errors import InputError

COMPRESSIONS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Left to choose among all encodings, charset_normalizer takes cp1252 for another code page.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SAMPLE_BYTES = 64 * 2**20


@contextmanager
def open_text(path: Path, notes: list[str]) -> Iterator[TextIO]:
    """The file, decompressed and decoded, with every line ending turned into a newline."""
    opener = COMPRESSIONS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        sample = file.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES:
        # Half a character would rule out the right encoding. End after an ASCII byte, at a
        # multiple of UTF-32's four bytes.
        sample = sample[: next((n for n in range(len(sample), 0, -4) if sample[n - 1] < 128), None)]
    # Not preemptive: a row that says `charset=windows-1252` is data, and declares nothing.
    match = from_bytes(sample, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(f"{path} is not UTF-8, -16, -32 or Windows-1252 text. Save it as UTF-8.")
    encoding = match.encoding
    del sample, match  # This generator would hold them for as long as the file is read.
    if encoding != "utf_8":
        notes.append(f"{path} is read as {encoding}. If that is wrong, save it as UTF-8.")
    try:
        with opener(path, "rt", encoding="utf_8_sig" if encoding == "utf_8" else encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is only partly {encoding} ({error}). Save it as UTF-8.") from None


def numbered_lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        # Files joined with `cat` keep their byte order marks.
        yield number, line.removeprefix("\ufeff")
