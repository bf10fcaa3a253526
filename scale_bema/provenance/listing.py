"""Lists the files that go into a project's snapshot."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from scale_bema.errors import InputError
from scale_bema.provenance import git
from scale_bema.provenance.manifest import Secret, read_manifest
from scale_bema.provenance.project import Project
from scale_bema.provenance.rules import BEHIND_LINK, PathFilter, is_code

MAX_FILES = 200_000

logger = logging.getLogger(__name__)


@dataclass
class Listing:
    """Paths are relative to the project's root. Those of folders end in a slash."""

    rules: PathFilter
    paths: dict[str, bool] = field(default_factory=dict)
    """Each file to take, and whether it is tracked."""
    skipped: dict[str, str] = field(default_factory=dict)
    repositories: list[str] = field(default_factory=list)
    """The path prefix of each git repository: the root's is empty, then come nested ones."""
    allowed: set[str] = field(default_factory=set)
    """Files that are taken as they are."""
    secrets: list[Secret] = field(default_factory=list)

    def add_file(self, path: str, *, tracked: bool) -> None:
        if not self.rules.includes(path):
            return
        if reason := self.rules.skip_reason(path, tracked=tracked):
            self.skip(*reason)
        else:
            self.paths[path] = tracked
        _check_file_count(self.rules.root, len(self.paths))

    def skip(self, path: str, reason: str) -> None:
        if self.rules.includes(path):
            self.skipped.setdefault(path, reason)

    def allow(self, names: Sequence[str]) -> None:
        """Takes these files and folders, except for the caches, outputs and so on inside one."""
        for name in names:
            full, path = self.rules.root / name, PurePosixPath(name).as_posix()
            if full.parent.resolve() != full.parent:  # Its copy would be written through the link.
                self.skip(path, BEHIND_LINK)
            elif full.is_dir() and not full.is_symlink():
                self.skipped.pop(f"{path}/", None)
                self.allowed.update(_walk(self, "" if path == "." else f"{path}/"))
            elif os.path.lexists(full):
                self.allowed.add(path)
        for path in self.allowed:
            self.skipped.pop(path, None)
            self.paths.setdefault(path, False)


def list_project(project: Project, rules: PathFilter) -> Listing:
    listing = Listing(rules)
    if project.kind == "git":
        try:
            _list_repository(listing, "")
            return listing
        except git.GitError as error:
            logger.warning("The snapshot has no commit and no diffs, because %s", error)
            listing = Listing(rules)
    found = _walk(listing, "", project.only)
    if project.kind == "snapshot":
        # A job that runs from a frozen copy writes its outputs there. Only new code counts.
        known = read_manifest(project.root).files
        for path in found:
            if path in known or is_code(path):
                listing.add_file(path, tracked=path in known)
        return listing
    ignored = set() if project.kind == "package" else _ignored(project.root, found)
    for path in found:
        if path in ignored:
            listing.skip(path, "ignored")
        else:
            listing.add_file(path, tracked=project.kind == "package")
    return listing


def _list_repository(listing: Listing, prefix: str) -> None:
    folder = listing.rules.root / prefix
    listing.repositories.append(prefix)
    for entry in git.paths(folder, "ls-files", "-z", "--stage"):
        details, path = entry.split("\t", 1)
        if details.startswith("160000"):
            _list_inner_repository(listing, f"{prefix}{path}/")
        else:
            listing.add_file(prefix + path, tracked=True)
    untracked = ("ls-files", "-z", "--others", "--exclude-standard")
    for path in git.paths(folder, *untracked):
        if path.endswith("/"):
            _list_inner_repository(listing, prefix + path)
        else:
            listing.add_file(prefix + path, tracked=False)
    for path in git.paths(folder, *untracked, "--ignored", "--directory"):
        reason = path.endswith("/") and listing.rules.folder_skip_reason(prefix + path[:-1])
        listing.skip(prefix + path, reason or "ignored")


def _list_inner_repository(listing: Listing, prefix: str) -> None:
    if prefix in listing.repositories or not listing.rules.includes(prefix):
        return
    if reason := listing.rules.skip_reason(f"{prefix}__init__.py", tracked=False):
        listing.skip(*reason)
    elif (listing.rules.root / prefix / ".git").exists():
        _list_repository(listing, prefix)
    else:
        listing.skip(prefix, "submodule not checked out")


def _walk(listing: Listing, top: str, only: str | None = None) -> list[str]:
    """Every file and link below `top`, without entering a folder that the rules leave out."""
    rules = listing.rules
    found: list[str] = []
    folders, seen = [top], 0
    while folders:
        prefix = folders.pop()
        try:
            entries = list(os.scandir(rules.root / prefix))
        except OSError:
            listing.skip(prefix, "unreadable")
            continue
        for entry in entries:
            path = prefix + entry.name
            if (only and not prefix and path != only) or not rules.includes(path):
                continue
            _check_file_count(rules.root, seen := seen + 1)
            if not entry.is_dir(follow_symlinks=False):
                found.append(path)
            elif reason := rules.folder_skip_reason(path):
                listing.skip(f"{path}/", reason)
            else:
                folders.append(f"{path}/")
    return found


def _ignored(root: Path, paths: list[str]) -> set[str]:
    try:
        if any(path.endswith(".gitignore") for path in paths):
            return git.ignored_without_repository(root, paths)
    except git.GitError as error:
        logger.warning("The snapshot does not follow .gitignore, because %s", error)
    return set()


def _check_file_count(root: Path, count: int) -> None:
    if count > MAX_FILES:
        raise InputError(
            f"{root} holds more than {MAX_FILES:,} files. Name the folders with code in `include`."
        )
