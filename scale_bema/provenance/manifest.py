"""A snapshot's `manifest.json`: its fields, how it is read, and how two of them differ."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.provenance.launch import Launch
from scale_bema.text import first_few

FORMAT_VERSION = 2
RECORDS = ".provenance"  # Not ".snapshot", which many NFS servers reserve.
MANIFEST = f"{RECORDS}/manifest.json"
SECRET = "secret"  # A reason in `skipped`.

FileEntry = dict[str, str | bool]
"""A file's `sha256` and whether it is `executable`, or the target of a `link`."""


@dataclass(frozen=True)
class GitState:
    commit: str | None
    branch: str | None
    remote: str | None
    default_branch: str | None
    merge_base: str | None
    submodules: dict[str, str | None]
    changed_since_diffs: list[str] = field(default_factory=list)
    """In a snapshot of a snapshot, the edited files that the inherited diffs do not cover."""


@dataclass(frozen=True)
class Secret:
    """Where a secret was found, and by which rule. Its value is stored nowhere."""

    path: str
    line: int
    rule: str


@dataclass(frozen=True)
class Manifest:
    digest: str
    source: dict[str, str]
    git: GitState | None
    launch: Launch
    files: dict[str, FileEntry]
    diffs: list[str]
    redacted: list[str]
    skipped: dict[str, str]
    skipped_count: int
    # Format 1 has neither of these.
    secrets: list[Secret] = field(default_factory=list)
    allowed: list[str] = field(default_factory=list)

    @property
    def commit(self) -> str | None:
        return self.git.commit if self.git else None

    @property
    def altered(self) -> list[str]:
        """The files that were redacted, or left out as secret. A job would not read the same."""
        return sorted([*self.redacted, *(p for p, why in self.skipped.items() if why == SECRET)])

    def to_json(self) -> dict[str, Any]:
        # `asdict` would spend a second on copying the entries of a large project.
        fields = {"version": FORMAT_VERSION, **asdict(replace(self, files={})), "files": self.files}
        if self.git and not self.git.changed_since_diffs:
            del fields["git"]["changed_since_diffs"]
        return fields


def read_manifest(snapshot: Path) -> Manifest:
    path = snapshot / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("version")) in (1, FORMAT_VERSION):
            git = GitState(**fields["git"]) if fields["git"] else None
            secrets = [Secret(**secret) for secret in fields.get("secrets", ())]
            parts = {"git": git, "launch": Launch(**fields["launch"]), "secrets": secrets}
            files = {name: dict(entry) for name, entry in fields["files"].items()}
            return Manifest(**fields | parts | {"files": files})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The manifest {path} cannot be read: {error}") from None
    raise InputError(f"{path} has format {version}; this release reads 1 and {FORMAT_VERSION}.")


def changed_files(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[str]]:
    """Compares the `files` of two manifests. Kinds of change that did not occur are left out."""
    changes = {
        "edited": [path for path in new if path in old and old[path] != new[path]],
        "added": [path for path in new if path not in old],
        "removed": [path for path in old if path not in new],
    }
    return {kind: paths for kind, paths in changes.items() if paths}


def describe_changes(old: Manifest, new: Manifest) -> list[str]:
    """A line for each kind of change between two manifests."""
    changes = changed_files(old.files, new.files)
    lines = [f"{kind}: {first_few(paths)}" for kind, paths in changes.items()]
    if old.commit != new.commit:
        lines.append(f"commit: {old.commit or 'none':.12} -> {new.commit or 'none':.12}")
    return lines if changes else [*lines, "the files are the same"]
