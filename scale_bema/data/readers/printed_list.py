"""A list in a CSV cell as `datasets` and pandas write it: printed by NumPy or Python, not JSON."""

import ast
import json
import re
from datetime import datetime

from scale_bema.data.rows import date_text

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
