"""Reading a YAML or DeepSpeed config, within limits on its size, nesting and numbers.

A repeated key is refused: both parsers would silently keep its last value.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import hjson
import yaml

from scale_bema.errors import InputError
from scale_bema.text import printable

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 20_000
MAX_DIGITS = 100
"""Longer numbers are not even converted, which could take minutes."""

EMPTY: dict[str, Any] = {}
"""What a YAML key with nothing after it is read as. Only a written `null` is None."""

_TOO_DEEP = f"is nested too deeply: a config may be {MAX_DEPTH} levels deep"


def read_config(path: Path, language: Literal["YAML", "JSON"]) -> Any:
    """JSON is read as DeepSpeed reads it: as Hjson, which has comments and trailing commas."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is larger than the limit of 1 MiB for a config.")
    try:
        if language == "YAML":
            check_yaml_size(text, str(path))
            content = yaml.load(text, _Loader)
        else:
            content = hjson.loads(text, object_pairs_hook=_without_repeats)
        # An empty file may be a failed copy, and must not be read as a config of defaults.
        if content is None or not text.strip():
            raise ValueError("it is empty")
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path} {_TOO_DEEP}.") from None
    except IndexError:  # Hjson reads past the end of the text
        raise InputError(
            f"{path} is not valid {language}: a comment or value has no end."
        ) from None
    except (ValueError, OverflowError, KeyError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {language}: {one_line(error)}") from None
    if is_deeper(content, MAX_DEPTH):
        raise InputError(f"{path} {_TOO_DEEP}.")
    return content


def check_yaml_size(text: str, name: str) -> None:
    """Check YAML's size before loading it: nested aliases can expand to billions of values."""
    total = 0
    unfinished: list[tuple[str | None, int]] = []  # Each open collection's anchor and start.
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        is_cycle = False
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            is_cycle = any(anchor == event.anchor for anchor, _ in unfinished)
            total += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100  # Long text counts for more.
            total += sizes[event.anchor]
            if len(event.value) > MAX_DIGITS and not event.value.strip("0123456789+-_:"):
                line = f" in line {event.start_mark.line + 1}" if event.start_mark else ""
                raise InputError(f"{name} has a number of over {MAX_DIGITS} digits{line}.")
        if is_cycle or len(unfinished) > MAX_DEPTH:
            raise InputError(f"{name} {_TOO_DEEP}.")
        if total > MAX_VALUES:
            raise InputError(f"{name} has more than {MAX_VALUES:,} values, aliases included.")


def is_deeper(value: object, levels: int) -> bool:
    """Whether lists and mappings are nested more than `levels` deep in `value`."""
    items = [value]
    for _ in range(levels):
        items = [child for item in items for child in _children(item)]
    return any(isinstance(item, list | dict) for item in items)


def refuse_huge_integers(value: object, name: str) -> None:
    """Beyond 64 bits, torch and Python's own floats fail with errors that name no setting."""
    if isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{name} is too large: whole numbers must be below 2^63.")
    for child in _children(value):
        refuse_huge_integers(child, name)


def one_line(error: Exception) -> str:
    """An error's message as one short line. Parsers quote values of any length."""
    text = printable(" ".join(str(error).split()))
    return text if len(text) <= 400 else f"{text[:250]} … {text[-150:]}"


def _children(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if type(value) is list else ()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{key} appears twice")
        entries[key] = value
    return entries


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# No setting is a date, so a run that is named 2026-03-14 or 2026-02-30 keeps that name.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else {})
