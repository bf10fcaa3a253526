"""Takes a snapshot: find the project, list and read its files, add their history, store them."""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.provenance import contents
from scale_bema.provenance.config import SnapshotConfig
from scale_bema.provenance.contents import refuse_if_altered, report_differences
from scale_bema.provenance.history import inherit_history, read_history
from scale_bema.provenance.listing import Listing, Project, find_project, list_project
from scale_bema.provenance.manifest import (
    MANIFEST,
    SECRET,
    GitState,
    Launch,
    Manifest,
    describe_changes,
    describe_launch,
    global_rank,
    package_versions,
    read_manifest,
)
from scale_bema.provenance.rules import PathFilter
from scale_bema.provenance.secrets import load_scanner
from scale_bema.provenance.store import File, Snapshot, write_named_snapshot, write_snapshot
from scale_bema.text import first_few

FOLDER_VARIABLE = "CODE_SNAPSHOT_DIRNAME"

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
        source = source or _main_script()
        return create_snapshot(source, default_dir, config, launch, exclude=exclude)
    except Exception as error:
        logger.warning("No code snapshot was taken: %s: %s", type(error).__name__, error)
        return None


def create_snapshot(
    source: Path,
    default_dir: Path,
    config: SnapshotConfig,
    launch: Launch,
    *,
    label: str | None = None,
    reuse: bool = False,
    unaltered: bool = False,
    exclude: Sequence[Path] = (),
) -> Snapshot:
    """Like `take_snapshot`, but works on any rank and raises on failure.

    With `reuse`, `label` is the whole name, and a snapshot of that name is never taken again.
    With `unaltered`, it also raises if a file has to be changed or left out for a secret.
    """
    if label is not None and not re.fullmatch(r"\w[\w.+=@,-]{0,99}", label):
        raise InputError(
            f"{label!r} cannot name a snapshot. Use up to 100 letters, digits and any of _.+=@,- "
            "and start with a letter or digit."
        )
    chosen = config.dir or os.environ.get(FOLDER_VARIABLE) or default_dir
    folder = Path(chosen).expanduser().resolve()
    project = find_project(source)
    load_scanner()
    listing = list_project(project, PathFilter(project.root, config.include, [*exclude, folder]))
    named = folder / label if label and reuse else None
    # A snapshot that is reused is compared with the project on its own terms.
    reused = read_manifest(named) if named and (named / MANIFEST).is_file() else None
    listing.allow(reused.allowed if reused else config.allow)
    outer = read_manifest(project.root) if project.kind == "snapshot" else None
    if outer:
        listing.allow(outer.allowed)
    files = contents.read_files(listing, config)
    if not files:
        among = f" under {first_few(config.include)}" if config.include else ""
        raise InputError(f"{project.root} has no source or config file{among}.")
    _warn_if_absent(Path(source), listing, files, config)

    entries = {path: file.entry() for path, file in files.items()}
    redacted = {path for path, file in files.items() if file.original}
    if outer:
        redacted |= files.keys() & outer.redacted
        listing.secrets += [secret for secret in outer.secrets if secret.path in redacted]
        for left_out in set(outer.altered) - {*outer.redacted, *files}:
            listing.skip(left_out, SECRET)
        git, diffs = inherit_history(project.root, entries)
    else:
        git, diffs = read_history(listing, files, config)
    manifest = Manifest(
        digest=_digest(entries, git, diffs),
        source={"kind": project.kind, "root": str(project.root)},
        git=git,
        launch=replace(launch, packages=package_versions()),
        files=entries,
        diffs=sorted(diffs),
        redacted=sorted(redacted),
        skipped=dict(sorted(listing.skipped.items())),
        skipped_count=len(listing.skipped),
        secrets=sorted(set(listing.secrets), key=astuple),
        allowed=sorted(listing.allowed & files.keys()),
    )
    if unaltered and not reused:  # Before the name is taken, so that the remedy works.
        refuse_if_altered(manifest, stored_in=project.root if outer else None)
    if named:
        snapshot = write_named_snapshot(named, files | diffs, manifest)
        if unaltered:
            refuse_if_altered(snapshot.record, stored_in=named)
        allowed = contents.with_parent_folders(snapshot.record.allowed)
        if reused and (late := [path for path in config.allow if str(Path(path)) not in allowed]):
            logger.warning(
                "%s was taken without allowing %s. For that, delete it or choose another name.",
                label,
                first_few(late),
            )
        if snapshot.record.files != entries:
            changes = "; ".join(describe_changes(snapshot.record, manifest))
            logger.warning("%s is reused, without the project's later changes: %s", label, changes)
    else:
        path = folder / (f"{label}-{manifest.digest[:12]}" if label else manifest.digest[:12])
        snapshot = write_snapshot(
            path, files | diffs, manifest, lambda copy: _has_other_code(copy, files)
        )
    report_differences(snapshot.record)
    return snapshot


def _main_script() -> Path:
    """A notebook or `python -c` has none: its code is where it was started."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return Path(script) if script and Path(script).exists() else Path.cwd()


def _digest(entries: Mapping[str, Any], git: GitState | None, diffs: Mapping[str, File]) -> str:
    """Covers the files and their place in history, but no names of branches, hosts or folders."""
    commits = (git.commit, git.merge_base, git.submodules) if git else (None, None, None)
    content = [entries, commits, {name: file.entry() for name, file in diffs.items()}]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _has_other_code(snapshot: Path, files: Mapping[str, File]) -> bool:
    """A module dropped into a frozen copy changes what runs from it."""
    try:
        listing = list_project(Project("snapshot", snapshot), PathFilter(snapshot))
    except InputError:
        return True
    return not listing.paths.keys() <= files.keys()


def _warn_if_absent(
    source: Path, listing: Listing, files: Mapping[str, File], config: SnapshotConfig
) -> None:
    """A path that the user named is more likely mistyped or ignored than meant to be absent."""
    own = source.expanduser().resolve().relative_to(listing.rules.root).as_posix()
    present = contents.with_parent_folders(files)
    named = [*(config.include or [own]), *config.allow]
    if absent := [path for path in named if str(Path(path)) not in present]:
        logger.warning("The snapshot holds nothing of: %s", first_few(absent))
