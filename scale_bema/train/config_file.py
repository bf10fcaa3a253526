"""Reading a YAML or JSON config within limits on size and nesting.

A repeated key is refused: both parsers would silently keep its last value.
"""

import json
from pathlib import Path
from typing import Any, Literal

import yaml

from scale_bema.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16


def is_deeper(value: object, levels: int) -> bool:
    """Whether lists and mappings are nested more than `levels` deep in `value`."""
    items = [value]
    for _ in range(levels):
        # Each container once: YAML's aliases can repeat one exponentially often.
        parents = {id(item): item for item in items if isinstance(item, list | dict)}.values()
        items = [child for p in parents for child in (p.values() if isinstance(p, dict) else p)]
    return any(isinstance(item, list | dict) for item in items)


def read_config(path: Path, language: Literal["YAML", "JSON"]) -> Any:
    too_deep = InputError(f"{path} is nested too deeply: a config may be {MAX_DEPTH} levels deep.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB for a config.")
    try:
        if language == "YAML":
            content = yaml.load(data, _Loader)
        else:
            content = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {language}: {error}") from None
    except RecursionError:
        raise too_deep from None
    if is_deeper(content, MAX_DEPTH):
        raise too_deep
    return content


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
