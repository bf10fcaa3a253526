"""Text files in the encodings and line endings that editors and spreadsheets save."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from scale_bema.data.readers.expansion import COMPRESSIONS, check_expansion
from scale_bema.data.rows import MAX_ROW_CHARACTERS, too_long
from scale_bema.errors import InputError

# In order of preference. Among all encodings, charset_normalizer takes cp1252 for another one.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SAMPLE_BYTES = 64 * 2**20
MAX_CHAOS = 0.6
"""The library's score from which cp1252 is taken for another code page. Finnish reaches 0.45."""


@contextmanager
def open_text(path: Path, notes: list[str]) -> Iterator[TextIO]:
    """The file, decompressed and decoded, with every line ending turned into a newline."""
    check_expansion(path)
    opener = COMPRESSIONS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        sample = file.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES:
        # Half a character would rule out the right encoding. End after an ASCII byte, at a
        # multiple of UTF-32's four bytes.
        sample = sample[: next((n for n in range(len(sample), 0, -4) if sample[n - 1] < 128), None)]
    # Not preemptive: a row that says `charset=windows-1252` is data, and declares nothing. The
    # library's score is for prose, and misjudges text such as "86×66", so only cp1252 needs it.
    matches = from_bytes(
        sample, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    fitting = (each for each in matches if each.encoding != "cp1252" or each.chaos < MAX_CHAOS)
    match = min(fitting, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None:
        raise InputError(
            f"{path} is not UTF-8, -16 or -32, and does not look like Windows-1252. "
            "Save it as UTF-8."
        )
    encoding = match.encoding
    del sample, match, matches  # This generator would hold them for as long as the file is read.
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
