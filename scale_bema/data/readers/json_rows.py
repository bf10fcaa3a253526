"""Reads JSON Lines and JSON. The content decides which, since the suffix is often wrong."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

from scale_bema.data.readers.files import BOM, numbered_lines
from scale_bema.data.rows import MAX_ROW_CHARACTERS, Row, show
from scale_bema.errors import InputError

# A document is held in memory whole, by every rank. JSON Lines are streamed and have no limit.
MAX_DOCUMENT_CHARACTERS = 2_000_000_000
BLOCK = 1 << 20
# A parsed `{},` takes 24 times its length in memory. Real rows have far fewer brackets than that.
FREE_BRACKETS, MIN_BRACKET_SPACING = 5_000_000, 5

# Keys under which exports keep their list of rows.
WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "train")

# Not strict, so that a string may hold a literal tab.
DECODER = json.JSONDecoder(strict=False)
NOT_SPACE = re.compile(r"\S")


def read_json(file: TextIO, name: str, by_line: bool) -> Iterator[Row]:
    """The objects in a file. `by_line` is whether its suffix is that of JSON Lines."""
    head = file.read(MAX_ROW_CHARACTERS).removeprefix(BOM).lstrip()
    file.seek(0)
    first, _, rest = head.partition("\n")
    first = first.strip()
    if by_line:
        is_document = first == "{" or first.startswith("[")
    else:
        is_document = not (first.startswith("{") and first.endswith("}") and rest.strip())
    del head, rest
    if is_document:
        yield from _read_document(file, name)
        return
    for number, line in numbered_lines(file, name):
        if line.strip():
            where = f"{name}, line {number}"
            yield _row(where, parse_json(line.rstrip(), where))


def parse_json(text: str, where: str) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(where, error) from None


def _read_document(file: TextIO, name: str) -> Iterator[Row]:
    # In blocks, since `read` allocates all that it is asked for.
    blocks = iter(lambda: file.read(BLOCK), "")
    text = "".join(islice(blocks, MAX_DOCUMENT_CHARACTERS // BLOCK + 1)).removeprefix(BOM)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{name} is longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters for one "
            "JSON document. Save it as JSON Lines."
        )
    if text.count("{") + text.count("[") > max(FREE_BRACKETS, len(text) // MIN_BRACKET_SPACING):
        raise InputError(
            f"{name} has over {FREE_BRACKETS:,} objects and lists, nearly all empty, which is too "
            "many for one JSON document. Save it as JSON Lines."
        )
    cursor = _Cursor(text, name)
    while not cursor.at_end():
        if not cursor.skip("["):
            yield from _unwrap(_row(*cursor.value()), name)
            continue
        while not cursor.skip("]"):
            yield _row(*cursor.value())
            if not cursor.skip(",") and not cursor.peek("]"):
                where = cursor.where()
                raise InputError(f"{where}: not valid JSON: expected ',' or ']' after a row.")


def _unwrap(outer: Row, name: str) -> Iterator[Row]:
    """The rows in a top-level object: a list under a usual key, columns, or the object itself."""
    lists = [v for k, v in outer.values.items() if k.casefold() in WRAPPERS and isinstance(v, list)]
    columns = list(outer.values.values())
    if len(lists) == 1:
        rows = lists[0]
    elif columns and all(_is_column(column, columns[0]) for column in columns):
        indices = columns[0] if isinstance(columns[0], dict) else range(len(columns[0]))
        rows = [{key: column[i] for key, column in outer.values.items()} for i in indices]
    else:
        yield outer
        return
    for number, row in enumerate(rows, 1):
        yield _row(f"{name}, row {number}", row)


def _is_column(value: Any, first: Any) -> bool:
    """Whether `value` is a column like `first`, as pandas or `Dataset.to_dict` writes them."""
    if isinstance(value, dict) and isinstance(first, dict):
        return value.keys() == first.keys() and all(map(str.isdigit, value))
    if isinstance(value, list) and isinstance(first, list):
        # A list of objects is one row's conversation.
        return len(value) == len(first) and not any(isinstance(cell, dict) for cell in value)
    return False


class _Cursor:
    """Parses a document one row at a time.

    `json.load` would hold every row in memory at once, and keeps no line numbers for messages.
    """

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._position, self._line, self._values_on_line = 0, 1, 0
        self._move_to(0)

    def where(self) -> str:
        # A line alone would not find a row in a minified file.
        nth = f", row {self._values_on_line + 1}" if self._values_on_line else ""
        return f"{self._name}, line {self._line}{nth}"

    def at_end(self) -> bool:
        return self._position == len(self._text)

    def peek(self, mark: str) -> bool:
        return self._text.startswith(mark, self._position)

    def skip(self, mark: str) -> bool:
        if seen := self.peek(mark):
            self._move_to(self._position + len(mark))
        return seen

    def value(self) -> tuple[str, Any]:
        """Where the next value starts, and the value."""
        where = self.where()
        try:
            value, end = DECODER.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            raise _invalid(f"{self._name}, line {error.lineno}", error) from None
        except (ValueError, RecursionError) as error:
            raise _invalid(where, error) from None
        self._values_on_line += 1
        self._move_to(end)
        return where, value

    def _move_to(self, position: int) -> None:
        token = NOT_SPACE.search(self._text, position)
        position = token.start() if token else len(self._text)
        if newlines := self._text.count("\n", self._position, position):
            self._line, self._values_on_line = self._line + newlines, 0
        self._position = position


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where}: a row must be a JSON object with keys, not {show(value)}.")
    return Row(where, value)


def _invalid(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{where}: the JSON is nested too deeply to read.")
    if isinstance(error, json.JSONDecodeError):
        near = show(error.doc[max(error.pos - 25, 0) : error.pos + 25])
        problem = error.msg.removesuffix(" at")
        detail = f"{problem} at column {error.colno}, near {near}."
        return InputError(f"{where}: not valid JSON: {detail}")
    return InputError(f"{where}: not valid JSON: {error}")
