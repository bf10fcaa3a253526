"""Takes a snapshot: find the project, list and read its files, add their history, store them."""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.provenance.changes import changed_files
from scale_bema.provenance.config import SnapshotConfig
from scale_bema.provenance.contents import OVER_FILE_CAP, OVER_TOTAL_CAP, read_files
from scale_bema.provenance.git import GitError
from scale_bema.provenance.history import (
    HEAD_DIFF,
    MERGE_BASE_DIFF,
    describe_repository,
    make_diffs,
)
from scale_bema.provenance.launch import describe_launch, global_rank, package_versions
from scale_bema.provenance.listing import Listing, list_project
from scale_bema.provenance.project import Project, find_project
from scale_bema.provenance.rules import Rules
from scale_bema.provenance.store import FORMAT_VERSION, File, Snapshot, read_manifest, store
from scale_bema.text import first_few

FOLDER_VARIABLE = "CODE_SNAPSHOT_DIRNAME"
MAX_SKIPPED_LISTED = 10_000

logger = logging.getLogger(__name__)


def take_snapshot(
    default_dir: Path,
    config: SnapshotConfig | None = None,
    *,
    source: Path | None = None,
    command: Sequence[str] | str | None = None,
    run_config: Mapping[str, Any] | None = None,
    layout: Mapping[str, Any] | None = None,
    exclude: Sequence[Path] = (),
) -> Snapshot | None:
    """Copy the project around `source` (default: the main script), and record this launch.

    The copy goes into `config.dir`, or else $CODE_SNAPSHOT_DIRNAME, or else `default_dir`.
    `exclude` names outputs that lie inside the project. Call this on every rank: it makes no
    collective call, and gives None off global rank 0. A failure is logged and gives None too.
    """
    config = config or SnapshotConfig()
    try:
        if not config.enabled or global_rank() != 0:
            return None
        launch = describe_launch(command, run_config, layout)
        return freeze(source or _main_script(), default_dir, config, launch, exclude=exclude)
    except Exception as error:
        logger.warning("No code snapshot was taken: %s: %s", type(error).__name__, error)
        return None


def freeze(
    source: Path,
    default_dir: Path,
    config: SnapshotConfig,
    launch: Mapping[str, Any],
    *,
    label: str | None = None,
    exclude: Sequence[Path] = (),
) -> Snapshot:
    """`take_snapshot` on any rank, and with its errors."""
    if label is not None and not re.fullmatch(r"\w[\w.+=@,-]{0,99}", label):
        raise InputError(
            f"{label!r} cannot name a snapshot. Use up to 100 letters, digits and any of _.+=@,- "
            "and start with a letter or digit."
        )
    chosen = config.dir or os.environ.get(FOLDER_VARIABLE) or default_dir
    folder = Path(chosen).expanduser().resolve()
    project = find_project(source)
    listing = list_project(project, Rules(project.root, config.include, [*exclude, folder]))
    files = read_files(listing, config)
    if not files:
        among = f" under {first_few(config.include)}" if config.include else ""
        raise InputError(f"{project.root} has no source or config file{among}.")
    _warn_of_gaps(Path(source), listing, files, config)

    entries = {path: file.entry() for path, file in files.items()}
    git, diffs = _history(project, listing, files, entries, config)
    digest = _digest(entries, git, diffs)
    manifest = {
        "version": FORMAT_VERSION,
        "digest": digest,
        "source": {"kind": project.kind, "root": str(project.root)},
        "git": git,
        "launch": {**launch, "packages": package_versions()},
        "files": entries,
        "diffs": sorted(diffs),
        "redacted": [path for path, file in files.items() if file.redacted],
        "skipped": dict(sorted(listing.skipped.items())[:MAX_SKIPPED_LISTED]),
        "skipped_count": len(listing.skipped),
    }
    name = f"{label}-{digest[:12]}" if label else digest[:12]
    return store(folder, name, files | diffs, manifest, lambda path: _has_other_code(path, files))


def _main_script() -> Path:
    """A notebook or `python -c` has none: its code is where it was started."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return Path(script) if script and Path(script).exists() else Path.cwd()


def _history(
    project: Project,
    listing: Listing,
    files: Mapping[str, File],
    entries: Mapping[str, Any],
    config: SnapshotConfig,
) -> tuple[dict[str, Any] | None, dict[str, File]]:
    if project.kind == "snapshot":
        return _inherited_history(project.root, entries)
    git = None
    try:
        if listing.repositories:
            git = describe_repository(listing)
            return git, make_diffs(listing, files, git, config)
    except GitError as error:
        logger.warning("The snapshot has no diffs, because %s", error)
    return git, {}


def _inherited_history(
    parent: Path, entries: Mapping[str, Any]
) -> tuple[dict[str, Any] | None, dict[str, File]]:
    """A snapshot has no repository, so its copy takes over its commit and its diffs."""
    manifest = read_manifest(parent)
    git = manifest["git"]
    if git and (changes := changed_files(manifest["files"], entries)):
        since = {*git.get("changed_since_diffs", ()), *(p for ps in changes.values() for p in ps)}
        git["changed_since_diffs"] = sorted(since)
    present = (name for name in (HEAD_DIFF, MERGE_BASE_DIFF) if (parent / name).is_file())
    return git, {name: File((parent / name).read_bytes()) for name in present}


def _digest(
    entries: Mapping[str, Any], git: Mapping[str, Any] | None, diffs: Mapping[str, File]
) -> str:
    """Covers the files and their place in history, but no names of branches, hosts or folders."""
    commits = [(git or {}).get(key) for key in ("commit", "merge_base", "submodules")]
    content = [entries, commits, {name: file.entry() for name, file in diffs.items()}]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _has_other_code(snapshot: Path, files: Mapping[str, File]) -> bool:
    """A module dropped into a frozen copy changes what runs from it."""
    try:
        listing = list_project(Project("snapshot", snapshot), Rules(snapshot))
    except InputError:
        return True
    return not listing.paths.keys() <= files.keys()


def _warn_of_gaps(
    source: Path, listing: Listing, files: Mapping[str, File], config: SnapshotConfig
) -> None:
    """Speaks up where the copy may not run as the original does. The manifest lists the rest."""
    root = listing.rules.root
    own = source.expanduser().resolve().relative_to(root).as_posix()
    expected = [*config.include] if config.include else [own]
    folders = {str(folder) for path in files for folder in Path(path).parents}
    gaps = {
        "holds nothing of": [p for p in expected if str(Path(p)) not in folders | files.keys()],
        "leaves out, for their size": [
            path for path, why in listing.skipped.items() if why in (OVER_FILE_CAP, OVER_TOTAL_CAP)
        ],
        "has REDACTED in place of secrets in": [p for p, file in files.items() if file.redacted],
    }
    for gap, paths in gaps.items():
        if paths:
            logger.warning("The snapshot %s: %s", gap, first_few(paths))
