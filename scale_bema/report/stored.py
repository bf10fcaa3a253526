"""Reading what a run stored, which may have been damaged or edited since."""

import json
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from scale_bema.errors import InputError

T = TypeVar("T")


def setting(content: Any, *keys: str) -> Any:
    """`content[key][key]...`, or None."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def read(path: Path) -> Any:
    """JSON or YAML. None if it cannot be read: the report then claims nothing that rests on it."""
    try:
        return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return None


def validated(kind: type[T], content: Any, source: str) -> T:
    try:
        return TypeAdapter(kind).validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its top level"
        raise InputError(f"{source} is damaged. At {where}: {first['msg']}.") from None
