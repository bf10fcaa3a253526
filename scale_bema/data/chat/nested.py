"""Lists and objects in a row, which some file formats keep only as text."""

from contextlib import suppress
from typing import Any

from scale_bema.data.readers.json_rows import DECODER, parse_json
from scale_bema.data.readers.printed_list import is_abbreviated, printed_as_json
from scale_bema.data.rows import show
from scale_bema.errors import InputError


def as_list(value: Any, key: str, where: str) -> list[Any]:
    """A list, or the text of one, which is how a CSV cell holds it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parse_list(value, f"{where}, in {show(key)}")
    if not isinstance(value, list):
        raise InputError(f"{where}: {show(key)} must be a list of objects, not {show(value)}.")
    return value


def _parse_list(text: str, where: str) -> Any:
    try:
        return parse_json(text, where)
    except InputError:
        if is_abbreviated(text):
            raise InputError(
                f"{where}: a list was cut short with '...' when the file was written, as NumPy "
                "does beyond 1,000 items. Save the dataset as JSON Lines or Parquet."
            ) from None
        with suppress(SyntaxError, TypeError, ValueError):
            return parse_json(printed_as_json(text), where)
        raise


def as_object(value: Any) -> Any:
    """What `value` spells in JSON or as a printed Python dict. Else `value`."""
    value = decoded(value)
    if isinstance(value, str):
        with suppress(SyntaxError, TypeError, ValueError):
            if isinstance(printed := decoded(printed_as_json(value)), dict):
                return printed
    return value


def decoded(value: Any) -> Any:
    """The object or list that `value` spells in JSON, however often encoded. Else `value`."""
    inner = value
    with suppress(ValueError, RecursionError):
        while isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
            inner = DECODER.decode(inner)
    return inner if isinstance(inner, dict | list) else value
