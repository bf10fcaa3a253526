"""Text files in the encodings and line endings that editors and spreadsheets save."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TextIO

from scale_bema.data.rows import MAX_ROW_CHARACTERS, too_long
from scale_bema.errors import InputError

COMPRESSIONS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BLOCK = 1 << 20

# Under `surrogateescape`, each byte that is not UTF-8 becomes U+DC00 plus its value.
STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Real UTF-8, a byte that Windows-1252 lacks, or a run of bytes as in a non-Latin script.
NOT_WESTERN = re.compile(
    "[^\x00-\x7f\udc80-\udcff]|[\udc81\udc8d\udc8f\udc90\udc9d]|[\udc80-\udcff]{4}"
)


def open_text(path: Path, notes: list[str]) -> TextIO:
    """The file, decompressed and decoded, with every line ending turned into a newline."""
    return io.TextIOWrapper(_open_bytes(path), encoding=_find_encoding(path, notes))


def numbered_lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        # Files joined with `cat` keep their byte order marks.
        yield number, line.removeprefix("\ufeff")


def _open_bytes(path: Path) -> IO[bytes]:
    return COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb")


def _find_encoding(path: Path, notes: list[str]) -> str:
    with _open_bytes(path) as file:
        head = file.read(1024)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.count(b"\0") > len(head) // 10:
        raise InputError(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    line, western = _first_line_not_utf8(path)
    if line is None:
        return "utf-8-sig"
    if not western:
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.")
    notes.append(f"{path}: line {line} is not UTF-8, so the file was read as Windows-1252.")
    return "cp1252"


def _first_line_not_utf8(path: Path) -> tuple[int | None, bool]:
    """That line, if there is one, and whether the whole file looks like Windows-1252."""
    found, western, line = None, True, 1
    with io.TextIOWrapper(_open_bytes(path), encoding="utf-8", errors="surrogateescape") as file:
        while (block := file.read(BLOCK)) and (found is None or western):
            if not block.isascii():
                western = western and not NOT_WESTERN.search(block)
                if found is None and (stray := STRAY_BYTE.search(block)):
                    found = line + block.count("\n", 0, stray.start())
            line += block.count("\n")
    return found, western
