"""Amending the JSON files of a model folder."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def settings_in(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or no JSON object: such a file is passed on as it is."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


@contextmanager
def edited(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's settings, and write them back if the block changed them."""
    before = settings_in(path)
    yield (after := copy.deepcopy(before))
    if before and after != before:
        path.write_text(json.dumps(after, indent=2) + "\n")


def token_ids(setting: int | list[int] | None) -> list[int]:
    """A setting such as `eos_token_id` may be one id, several or none."""
    return [setting] if isinstance(setting, int) else list(setting or ())
