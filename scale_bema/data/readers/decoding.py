"""Text files, decompressed and strictly decoded."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from scale_bema.data.readers.expansion import COMPRESSIONS, check_expansion
from scale_bema.data.rows import MAX_ROW_CHARACTERS, too_long
from scale_bema.errors import InputError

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
