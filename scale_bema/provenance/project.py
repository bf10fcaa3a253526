"""Finds the root of the project that a file belongs to."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from scale_bema.errors import InputError
from scale_bema.provenance import git
from scale_bema.provenance.rules import is_environment, is_snapshot

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True)
class Project:
    kind: Literal["git", "snapshot", "folder", "package"]
    root: Path
    only: str | None = None
    """The only entry of `root` to copy, where `root` is shared, as site-packages is."""


def find_project(source: Path) -> Project:
    """The innermost match wins, since a venv or a snapshot may sit inside a repository."""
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
