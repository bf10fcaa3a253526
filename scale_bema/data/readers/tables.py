"""Reads CSV and TSV. Cells stay text, so that answers like `007`, `1,5` and `NA` are unchanged."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TextIO

from scale_bema.data.readers.files import numbered_lines
from scale_bema.data.rows import MAX_ROW_CHARACTERS, Row, normalize_key, show, show_keys
from scale_bema.errors import InputError

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50
EXCEL_HINT = re.compile(r"sep=.\s*", re.IGNORECASE)

HeaderTest = Callable[[list[str]], bool]
"""Whether a line's cells name usable columns. A title above the header does not."""


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def read_csv(file: TextIO, name: str, is_header: HeaderTest, notes: list[str]) -> Iterator[Row]:
    """The rows below a table's header."""
    # This limit is global to the process, so it is only ever raised. The default is 128 kB.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = (line for _, line in numbered_lines(file, name))
    head = list(islice(lines, MAX_TITLE_LINES + 1))
    header = _find_header(head, is_header)
    if header is None:
        return
    if any(map(_has_cells, head[: header.line - 1])):
        notes.append(f"{name}: line {header.line} is the header; the lines above it are skipped.")
    seen = set()
    for key in filter(None, header.names):
        if normalize_key(key) in seen:
            raise InputError(
                f"{name}, line {header.line}: two columns are named {show(key)}. Rename one."
            )
        seen.add(normalize_key(key))

    # A space after a delimiter is part of the cell, unless the header is written as `a, b` too.
    spaced = f"{header.delimiter} " in head[header.line - 1]
    width = max((column for column, key in enumerate(header.names, 1) if key), default=0)
    for where, cells in _read_cells(chain(head[header.line :], lines), name, header, spaced):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == header.names:  # Joined files repeat the header.
            continue
        if any(stripped[width:]):
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {width} "
                f"({show_keys(filter(None, header.names))}). "
                f"Put double quotes around any cell that holds {header.delimiter!r}."
            )
        values = zip(header.names, cells, strict=False)
        yield Row(where, {key: cell for key, cell in values if key})


def _find_header(head: list[str], is_header: HeaderTest) -> _Header | None:
    """The first line that names usable columns, or else the first line, for an error to show."""
    first = None
    for number, line in enumerate(head, 1):
        if not _has_cells(line):
            continue
        readings = [_Header(number, _names(line, mark), mark) for mark in DELIMITERS]
        readings.sort(key=lambda header: -len(header.names))
        first = first or readings[0]
        for header in readings:
            if is_header(header.names):
                return header
    return first


def _has_cells(line: str) -> bool:
    return bool(line.strip(DELIMITERS + ' "\n')) and not EXCEL_HINT.fullmatch(line)


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _read_cells(
    lines: Iterable[str], name: str, header: _Header, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    # Strict, or one unclosed quote would swallow the rows after it.
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    start = header.line + 1  # A quoted cell may span lines, so `line_num` is a row's last line.
    try:
        for cells in reader:
            yield f"{name}, line {start}", cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start}: not valid CSV: {error}. Look for a double quote that is not "
            'closed, or one inside a quoted cell that is not written as "".'
        ) from None
