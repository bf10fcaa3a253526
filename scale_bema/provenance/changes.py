"""What differs between two snapshots."""

from collections.abc import Iterable, Mapping
from typing import Any

_NAMES_SHOWN = 10


def changed_files(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[str]]:
    """Compares the `files` of two manifests. Kinds of change that did not occur are left out."""
    changes = {
        "edited": [path for path in new if path in old and old[path] != new[path]],
        "added": [path for path in new if path not in old],
        "removed": [path for path in old if path not in new],
    }
    return {kind: paths for kind, paths in changes.items() if paths}


def describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A line for each kind of change between two manifests."""
    changes = changed_files(old["files"], new["files"])
    lines = [f"{kind}: {some_of(paths)}" for kind, paths in changes.items()]
    before, after = ((manifest["git"] or {}).get("commit") or "none" for manifest in (old, new))
    if before != after:
        lines.append(f"commit: {before[:12]} -> {after[:12]}")
    return lines if changes else [*lines, "the files are the same"]


def some_of(names: Iterable[str]) -> str:
    """The first few names, fit for one line of a terminal."""
    listed = [printable(name) for name in names]
    rest = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def printable(text: str) -> str:
    """`text` with line breaks and terminal escapes spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
