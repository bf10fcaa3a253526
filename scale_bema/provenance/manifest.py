"""What a snapshot's `manifest.json` records of the code and of its launch, and how two differ."""

import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.provenance.secrets import redact
from scale_bema.text import first_few

FORMAT_VERSION = 2
RECORDS = ".provenance"  # Not ".snapshot", which many NFS servers reserve.
MANIFEST = f"{RECORDS}/manifest.json"
SECRET = "secret"  # A reason in `skipped`.

FileEntry = dict[str, str | bool]
"""A file's `sha256` and whether it is `executable`, or the target of a `link`."""

# Innermost launcher first: the ranks that torchrun or mpirun starts inside a Slurm job all
# inherit the SLURM_PROCID of the one task that started them.
_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
)


@dataclass(frozen=True)
class Launch:
    """What can differ between two launches of the same code. Secrets in it are redacted."""

    time: str
    host: str
    cwd: str
    command: list[str]
    config: dict[str, Any] | None
    layout: dict[str, Any] | None
    packages: dict[str, str] = field(default_factory=dict)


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
    """The fields are stored in this order. `skipped` says why each path was left out."""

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
        """The files that were redacted or left out as secret, which a job may miss in the copy."""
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
    """Compare the `files` of two manifests. Kinds of change that did not occur are left out."""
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


def global_rank() -> int:
    """This process's rank in the whole job; 0 without a launcher."""
    # Ask a running process group first: `multiprocessing.spawn` sets no rank variable.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    for name in _RANK_VARIABLES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal():
            return int(value)
    return 0


def describe_launch(
    command: Sequence[str] | str | None = None,
    run_config: Mapping[str, Any] | None = None,
    layout: Mapping[str, Any] | None = None,
) -> Launch:
    words = shlex.split(command) if isinstance(command, str) else command
    return Launch(
        time=datetime.now(UTC).isoformat(timespec="microseconds"),
        host=platform.node(),
        cwd=str(Path.cwd()),
        command=redact([str(word) for word in (sys.orig_argv if words is None else words)]),
        config=redact(run_config),
        layout=redact(layout),
    )


def package_versions() -> dict[str, str]:
    """Python's version and that of every installed distribution."""
    versions = {"python": platform.python_version()}
    for distribution in metadata.distributions():
        # Parsing only the headers skips the long descriptions, which is most of the time.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        fields = dict(re.findall(r"(?m)^(Name|Version): (.*)", text.partition("\n\n")[0]))
        if len(fields) == 2:
            # Of two copies, Python imports the first on its path.
            versions.setdefault(fields["Name"], fields["Version"])
    return dict(sorted(versions.items(), key=lambda item: item[0].lower()))
