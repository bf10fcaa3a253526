"""What differs between two snapshots."""

from collections.abc import Mapping
from typing import Any

from scale_bema.text import first_few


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
    lines = [f"{kind}: {first_few(paths)}" for kind, paths in changes.items()]
    before, after = ((manifest["git"] or {}).get("commit") or "none" for manifest in (old, new))
    if before != after:
        lines.append(f"commit: {before[:12]} -> {after[:12]}")
    return lines if changes else [*lines, "the files are the same"]
