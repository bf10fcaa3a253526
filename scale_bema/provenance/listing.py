"""Finds the project that a file belongs to, and lists the files that go into its snapshot."""

import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

from scale_bema.errors import InputError
from scale_bema.provenance import git
from scale_bema.provenance.manifest import Secret, read_manifest
from scale_bema.provenance.rules import (
    BEHIND_LINK,
    PathFilter,
    is_code,
    is_environment,
    is_snapshot,
)

MAX_FILES = 200_000
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_SUBMODULE_MODE = "160000"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Project:
    kind: Literal["git", "snapshot", "folder", "package"]
    root: Path
    only: str | None = None
    """The only entry of `root` to copy, where `root` is shared, as site-packages is."""


@dataclass
class Listing:
    """The paths that a snapshot takes and skips. Listing, reading and diffing all add to it.

    Paths are relative to the project's root, and those of folders end in a slash.
    """

    rules: PathFilter
    paths: dict[str, bool] = field(default_factory=dict)
    """Each file to take, and whether it is tracked."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each path that is left out."""
    repositories: list[str] = field(default_factory=list)
    """The path prefix of each git repository: first "" for the root, then the nested ones."""
    allowed: set[str] = field(default_factory=set)
    """Files that the user has allowed. They are copied without a scan for secrets."""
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
        """Take these files and folders, except for the caches, outputs and so on inside one."""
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


def find_project(source: Path) -> Project:
    """The innermost project around `source`: a venv or a snapshot may sit inside a repository."""
    source = Path(source).expanduser().resolve()
    if not source.exists():
        raise InputError(f"There is no code at {source}.")
    folders = [source, *source.parents] if source.is_dir() else list(source.parents)
    for folder in folders:
        if is_snapshot(folder):
            return Project("snapshot", folder)
        if (folder / ".git").exists() and not _is_dotfiles(folder, source):
            return _outermost_repository(folder)
        if folder.name in ("site-packages", "dist-packages") and folder != source:
            return Project("package", folder, only=source.relative_to(folder).parts[0])
        if is_environment(folder) and source.parent == folder / "bin":
            return Project("package", source.parent, only=source.name)
    return _plain_folder(source, folders)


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


def _is_dotfiles(repository: Path, source: Path) -> bool:
    """A home folder that is kept in git is not the project of everything below it."""
    if repository != Path.home().resolve():
        return False
    try:
        return not git.paths(repository, "--literal-pathspecs", "ls-files", "-z", "--", str(source))
    except git.GitError:
        return True


def _outermost_repository(root: Path) -> Project:
    """Code in a submodule belongs to the outermost repository that pins it."""
    for outer in root.parents:
        modules = outer / ".gitmodules"
        if (outer / ".git").exists() and modules.is_file():
            lines = modules.read_text(errors="replace").splitlines()
            if f"path = {root.relative_to(outer).as_posix()}" in map(str.strip, lines):
                return _outermost_repository(outer)
    return Project("git", root)


def _plain_folder(source: Path, folders: list[Path]) -> Project:
    """Without git: the nearest folder with a project file, else the cwd, else that of `source`."""
    shared = {Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), Path(source.anchor)}
    for folder in folders:
        if folder not in shared and any((folder / name).is_file() for name in _PROJECT_FILES):
            return Project("folder", folder)
    here = Path.cwd()
    if here in folders and here not in shared and not (here / "__init__.py").exists():
        return Project("folder", here)
    # A package keeps its name in the copy, so that it can be imported from there.
    top = source
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    if (top / "__init__.py").is_file() or (top.is_file() and top.parent in shared):
        return Project("folder", top.parent, only=top.name)
    return Project("folder", top if top.is_dir() else top.parent)


def _list_repository(listing: Listing, prefix: str) -> None:
    folder = listing.rules.root / prefix
    listing.repositories.append(prefix)
    for entry in git.paths(folder, "ls-files", "-z", "--stage"):
        details, path = entry.split("\t", 1)
        if details.startswith(_SUBMODULE_MODE):
            _list_inner_repository(listing, f"{prefix}{path}/")
        else:
            listing.add_file(prefix + path, tracked=True)
    untracked = ("ls-files", "-z", "--others", "--exclude-standard")
    for path in git.paths(folder, *untracked):
        if path.endswith("/"):  # git lists a folder only if it is a repository of its own.
            _list_inner_repository(listing, prefix + path)
        else:
            listing.add_file(prefix + path, tracked=False)
    for path in git.paths(folder, *untracked, "--ignored", "--directory"):
        reason = path.endswith("/") and listing.rules.folder_skip_reason(prefix + path[:-1])
        listing.skip(prefix + path, reason or "ignored")


def _list_inner_repository(listing: Listing, prefix: str) -> None:
    if prefix in listing.repositories or not listing.rules.includes(prefix):
        return
    # An inner repository is left out if an untracked source file at its root would be.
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
