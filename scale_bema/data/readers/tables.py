"""CSV and TSV. Cells stay text as typed: `007`, `1,5` and `NA` are answers, not numbers."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from typing import NamedTuple, TextIO

from scale_bema.data.readers.files import numbered_lines
from scale_bema.data.rows import MAX_ROW_CHARACTERS, Row, date_text, normalize_key, show, show_keys
from scale_bema.errors import InputError

# JOINED data.readers.tables:
# CSV and TSV. Cells stay text as typed: `007`, `1,5` and `NA` are answers, not numbers.

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50
EXCEL_HINT = re.compile(r"sep=.\s*", re.IGNORECASE)

# Tells the cells of a table's header from those of a title above it.
HeaderTest = Callable[[list[str]], bool]


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def read_csv(file: TextIO, name: str, is_header: HeaderTest, notes: list[str]) -> Iterator[Row]:
    """The rows below a table's header."""
    # The limit is the process's, so it is only ever raised. The default is 128 kB.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = (line for _, line in numbered_lines(file, name))
    head = list(islice(lines, MAX_TITLE_LINES + 1))
    header = _find_header(head, is_header)
    if header is None:
        return
    if any(map(_has_cells, head[: header.line - 1])):
        notes.append(f"{name}: line {header.line} is the header; the lines above it are skipped.")
    _require_distinct(header.names, f"{name}, line {header.line}")
    # Only a header typed as `a, b` shows that a space after a delimiter is not part of the cell.
    spaced = f"{header.delimiter} " in head[header.line - 1]
    width = max((column for column, key in enumerate(header.names, 1) if key), default=0)
    for where, cells in _read_cells(chain(head[header.line :], lines), name, header, spaced):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == header.names:
            continue
        if any(stripped[width:]):
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {width} "
                f"({show_keys(filter(None, header.names))}). "
                f"Put double quotes around any cell that holds {header.delimiter!r}."
            )
        values = zip(header.names, cells, strict=False)
        yield Row(where, {key: cell for key, cell in values if key})


def _find_header(head: list[str], is_header: HeaderTest) -> Header | None:
    """The first line that names usable columns. Failing that the first, for the error to quote."""
    first = None
    for number, line in enumerate(head, 1):
        if not _has_cells(line):
            continue
        readings = [Header(number, _names(line, mark), mark) for mark in DELIMITERS]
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


def _require_distinct(names: list[str], where: str) -> None:
    seen = set()
    for name in filter(None, names):
        if normalize_key(name) in seen:
            raise InputError(f"{where}: two columns are named {show(name)}. Rename one.")
        seen.add(normalize_key(name))


def _read_cells(
    lines: Iterable[str], name: str, header: Header, spaced: bool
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


# JOINED data.readers.printed_list:
# A list in a CSV cell as `datasets` and pandas write it: printed by NumPy or Python, not JSON.

WORDS = {"None": "null", "True": "true", "False": "false", "nan": "null"}
NOT_JSON = re.compile(
    r"""
      (?P<string> '(?:[^'\\]++|\\.)*+'? | "(?:[^"\\]++|\\.)*+"? )
    | (?P<word> None | True | False | nan )
    | (?P<cut> \.\.\. )
    | (?P<gap> (?<=[\]})'"\de]) \s++ (?=[\[{'"\daTF]) )  # NumPy puts no commas between items
    | (?P<point> (?<=\d) \. (?!\d) )  # and writes 2.0 as 2.
    | datetime\.datetime\( (?P<date> [\d, ]++ ) \)
    | array\( | (?: ,\s*+dtype=\w++ )? \)
    """,
    re.VERBOSE,
)


def printed_as_json(text: str) -> str:
    """Raises SyntaxError or ValueError for a string or date that Python would not print."""
    return NOT_JSON.sub(_translate, text)


def is_abbreviated(text: str) -> bool:
    """Whether `...` stands for items, as NumPy prints a list of more than 1,000."""
    return any(found.lastgroup == "cut" for found in NOT_JSON.finditer(text))


def _translate(found: re.Match[str]) -> str:
    match found.lastgroup:
        case "string":
            return json.dumps(ast.literal_eval(found[0]), ensure_ascii=False)
        case "word":
            return WORDS[found[0]]
        case "cut":
            return found[0]
        case "gap":
            return ","
        case "point":
            return ".0"
        case "date":
            return json.dumps(date_text(datetime(*ast.literal_eval(found["date"] + ","))))
    return ""
