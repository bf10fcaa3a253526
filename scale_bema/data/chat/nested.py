"""Recovers the lists and objects within a row, which some file formats alter.

A CSV cell holds them as text: as JSON, or as Python or NumPy prints them. Arrow keeps their
structure but changes their keys and numbers, which `NormalForm` compensates for.
"""

import ast
import json
import re
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any

from scale_bema.data.readers.json_rows import DECODER, parse_json
from scale_bema.data.rows import date_text, show
from scale_bema.errors import InputError

# The parts of a printed list that JSON spells differently. `datasets` and pandas write such lists.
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


def as_list(value: Any, key: str, where: str) -> list[Any]:
    """`value` as a list. It is parsed if it is text, as in a CSV cell."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value, f"{where}, in {show(key)}")
    if not isinstance(value, list):
        raise InputError(f"{where}: {show(key)} must be a list of objects, not {show(value)}.")
    return value


def _parse_list(text: str, where: str) -> Any:
    try:
        return parse_json(text, where)
    except InputError:
        if any(found.lastgroup == "cut" for found in NOT_JSON.finditer(text)):
            raise InputError(
                f"{where}: a list was cut short with '...' when the file was written, as NumPy "
                "does beyond 1,000 items. Save the dataset as JSON Lines or Parquet."
            ) from None
        with suppress(SyntaxError, TypeError, ValueError):
            return parse_json(_printed_as_json(text), where)
        raise


def as_object(value: Any) -> Any:
    """`value` parsed, if it is JSON text or a printed Python dict. Otherwise `value` itself."""
    value = decoded(value)
    if isinstance(value, str):
        with suppress(SyntaxError, TypeError, ValueError):
            if isinstance(printed := decoded(_printed_as_json(value)), dict):
                return printed
    return value


def decoded(value: Any) -> Any:
    """The object or list in the JSON text `value`, even if encoded twice. Otherwise `value`."""
    inner = value
    with suppress(ValueError, RecursionError):
        while isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
            inner = DECODER.decode(inner)
    return inner if isinstance(inner, dict | list) else value


def _printed_as_json(text: str) -> str:
    """Raises SyntaxError or ValueError for a string or date that Python would not print."""
    return NOT_JSON.sub(_json_spelling, text)


def _json_spelling(found: re.Match[str]) -> str:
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


class NormalForm:
    """Rewrites nested values so that they give the same tokens from every file format.

    In Arrow, and so in every file that `datasets` writes, all objects at the same path within a
    column get the same keys in the same order, with nulls for those they lacked. Also, 3 becomes
    3.0 if another row has a float there. That cannot be undone, so values from every format are
    rewritten into a form that these changes do not affect.

    An instance handles one path, and has a child for each path below it. Call `see` on all rows
    before the first `rewrite`.
    """

    def __init__(self) -> None:
        # By an object's key, or None for a list's items.
        self._children: dict[str | None, NormalForm] = defaultdict(NormalForm)
        self._key_order: dict[str, int] = {}
        self._has_float = self._has_fraction = False

    def see(self, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                self._key_order.setdefault(key, len(self._key_order))
                self._children[key].see(item)
        elif isinstance(value, list):
            for item in value:
                self._children[None].see(item)
        elif isinstance(value, float):
            self._has_float = True
            self._has_fraction |= not value.is_integer()

    def rewrite(self, value: Any) -> Any:
        """`value` without nulls, its keys in order of first use, and one spelling per number."""
        if isinstance(value, dict):
            keys = sorted(value, key=self._key_order.__getitem__)
            return {k: self._children[k].rewrite(value[k]) for k in keys if value[k] is not None}
        if isinstance(value, list):
            return [self._children[None].rewrite(item) for item in value]
        # A float holds whole numbers exactly only up to 2^53.
        if self._has_float and type(value) in (int, float) and abs(value) < 2**53 and not value % 1:
            return int(value) if self._has_fraction else float(value)
        return value
