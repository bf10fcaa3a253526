"""Takes a snapshot: finds the project, lists and reads its files, adds diffs, and stores them."""

import hashlib
import json
import logging
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from scale_bema.errors import InputError
from scale_bema.provenance.contents import read_files, with_parent_folders
from scale_bema.provenance.history import inherit_history, read_history
from scale_bema.provenance.listing import Project, find_project, list_project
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
from scale_bema.provenance.rules import NEVER_CODE, SIZE_CAPS, PathFilter, SnapshotConfig
from scale_bema.provenance.secrets import load_scanner
from scale_bema.provenance.store import File, Snapshot, write_named_snapshot, write_snapshot
from scale_bema.text import first_few, printable

FOLDER_VARIABLE = "CODE_SNAPSHOT_DIRNAME"
_MAX_NAMED = 50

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
    collective call, and returns None off global rank 0. After a failure it warns and returns None.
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

    With `reuse`, `label` is the whole name, and an existing snapshot of that name is used as it is.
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
    load_scanner()  # It loads while the files are listed.
    listing = list_project(project, PathFilter(project.root, config.include, [*exclude, folder]))
    named = folder / label if label and reuse else None
    # Allow the same files as the reused snapshot did, or they would show up as changed.
    reused = read_manifest(named) if named and (named / MANIFEST).is_file() else None
    listing.allow(reused.allowed if reused else config.allow)
    parent = read_manifest(project.root) if project.kind == "snapshot" else None
    if parent:
        listing.allow(parent.allowed)

    files = read_files(listing, config)
    if not files:
        among = f" under {first_few(config.include)}" if config.include else ""
        raise InputError(f"{project.root} has no source or config file{among}.")
    # If a path that the user named is not in the snapshot, it is probably mistyped or ignored.
    entry_point = Path(source).expanduser().resolve().relative_to(project.root).as_posix()
    if absent := _missing([*(config.include or [entry_point]), *config.allow], among=files):
        logger.warning("The snapshot holds nothing of: %s", first_few(absent))

    entries = {path: file.entry() for path, file in files.items()}
    redacted = {path for path, file in files.items() if file.original}
    if parent:
        # The files come from a snapshot, so its redactions and omissions apply to this one too.
        redacted |= files.keys() & parent.redacted
        listing.secrets += [secret for secret in parent.secrets if secret.path in redacted]
        for left_out in set(parent.altered) - {*parent.redacted, *files}:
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

    if unaltered and not reused:  # Before writing, so that a retry can use the same name.
        _refuse_if_altered(manifest, stored_in=project.root if parent else None)
    if named:
        snapshot = write_named_snapshot(named, files | diffs, manifest)
        if unaltered:  # The stored snapshot may be older, or another job's.
            _refuse_if_altered(snapshot.record, stored_in=named)
        _warn_if_outdated(snapshot, manifest, config.allow if reused else [])
    else:
        path = folder / (f"{label}-{manifest.digest[:12]}" if label else manifest.digest[:12])
        snapshot = write_snapshot(
            path, files | diffs, manifest, lambda copy: _has_other_code(copy, files)
        )
    _warn_of_omissions(snapshot.record)
    return snapshot


def _main_script() -> Path:
    """The main script, or the current folder for a notebook or `python -c`."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return Path(script) if script and Path(script).exists() else Path.cwd()


def _digest(entries: Mapping[str, Any], git: GitState | None, diffs: Mapping[str, File]) -> str:
    """A hash of the files, commits and diffs, but not of the names of branch, host or folder."""
    commits = (git.commit, git.merge_base, git.submodules) if git else (None, None, None)
    content = [entries, commits, {name: file.entry() for name, file in diffs.items()}]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _has_other_code(snapshot: Path, files: Mapping[str, File]) -> bool:
    """Whether someone has added code to the snapshot, which may change what runs from it."""
    try:
        listing = list_project(Project("snapshot", snapshot), PathFilter(snapshot))
    except InputError:
        return True
    return not listing.paths.keys() <= files.keys()


def _missing(paths: Sequence[str], among: Collection[str]) -> list[str]:
    """The `paths` that are neither one of the files in `among` nor a folder above one."""
    present = with_parent_folders(among)
    return [path for path in paths if str(Path(path)) not in present]


def _warn_if_outdated(snapshot: Snapshot, wanted: Manifest, allow: Sequence[str]) -> None:
    """Say how a snapshot that is reused by name differs from one that would be taken now."""
    if not_allowed := _missing(allow, among=snapshot.record.allowed):
        logger.warning(
            "%s was taken without allowing %s. For that, delete it or choose another name.",
            snapshot.name,
            first_few(not_allowed),
        )
    if snapshot.record.files != wanted.files:
        logger.warning(
            "%s is reused, without the project's later changes: %s",
            snapshot.name,
            "; ".join(describe_changes(snapshot.record, wanted)),
        )


def _refuse_if_altered(manifest: Manifest, stored_in: Path | None) -> None:
    """`stored_in` is an existing snapshot in which the files are already altered."""
    if not (paths := manifest.altered):
        return
    lines = {secret.path: f"{secret.path}:{secret.line}" for secret in reversed(manifest.secrets)}
    remedy = (
        f"Copy each as it is (--allow {printable(shlex.quote(paths[0]))}), leave it out if the job "
        "does not read it (--exclude), or move the secret into the environment."
    )
    if stored_in:
        remedy = f"Take it again from the project, under another name than {stored_in}. {remedy}"
    raise InputError(
        "The command was not started: it would run without what looks secret in "
        f"{first_few([lines.get(path, path) for path in paths], _MAX_NAMED)}. {remedy}"
    )


def _warn_of_omissions(manifest: Manifest) -> None:
    """Warn of what was redacted or left out. This needs only the manifest, so reuse warns too."""
    found, skipped = defaultdict(list), defaultdict(list)
    for secret in manifest.secrets:
        found[secret.path].append(f"{secret.path}:{secret.line} ({secret.rule})")
    for path, reason in manifest.skipped.items():
        if path not in found and not (path.endswith("/") and reason in NEVER_CODE):
            skipped[reason].append(path)
    lines = [
        f"leaves out ({why}): {first_few(paths, _MAX_NAMED)}" for why, paths in skipped.items()
    ]
    # Format 1 names the redacted files, but not their lines.
    for path in dict.fromkeys([*found, *manifest.redacted]):
        change = "leaves out, for a secret," if path in manifest.skipped else "has REDACTED in"
        lines.append(f"{change} {first_few(found[path], _MAX_NAMED) or printable(path)}")
    for line in lines:
        logger.warning("The snapshot %s", line)
    if found or manifest.redacted or skipped.keys() - SIZE_CAPS:
        logger.warning(
            "To copy a file as it is, name it in the snapshot's `allow`. The full list is in %s.",
            MANIFEST,
        )
