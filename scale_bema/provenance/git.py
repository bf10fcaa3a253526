"""The git commands that a snapshot needs. None of them writes to the user's repository."""

import io
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from scale_bema.errors import ScaleBemaError

_TIMEOUT_SECONDS = 60
_DEFAULT_BRANCHES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
# Set inside a git hook or `git bisect run`, where they would point us at another repository.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class GitError(ScaleBemaError):
    """Git is missing, refuses the repository or takes too long."""


def run(folder: Path, *args: str, stdin: bytes = b"", ok: Sequence[int] = (0,)) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    env |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
    # `git diff` would otherwise rewrite the index, and collide with the user's own commands.
    command = ["git", "-C", str(folder), "-c", "diff.autoRefreshIndex=false", *args]
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, env=env, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git took more than {_TIMEOUT_SECONDS} s in {folder}") from None
    except OSError as error:
        raise GitError(f"git cannot be run: {error}") from None
    if done.returncode not in ok:
        reason = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(f"git failed in {folder}: {reason}")
    return done.stdout


def paths(folder: Path, *args: str, stdin: bytes = b"", ok: Sequence[int] = (0,)) -> list[str]:
    """The paths printed by a command that was given `-z`."""
    return os.fsdecode(run(folder, *args, stdin=stdin, ok=ok)).split("\0")[:-1]


def value(folder: Path, *args: str) -> str | None:
    """One line of output, or None where git has no answer, as for HEAD before the first commit."""
    return os.fsdecode(run(folder, *args, ok=(0, 1))).strip() or None


def read_blobs(folder: Path, blobs: Sequence[bytes]) -> dict[bytes, bytes]:
    """The contents of these objects, by their hashes."""
    if not blobs:
        return {}
    output = io.BytesIO(run(folder, "cat-file", "--batch", stdin=b"\n".join(blobs)))
    contents = {}
    for blob in blobs:
        header = output.readline().split()
        if header[-1:] == [b"missing"]:
            raise GitError(f"{folder} lacks the object {blob.decode()}")
        contents[blob] = output.read(int(header[-1]) + 1)[:-1]
    return contents


def commit_of(folder: Path, name: str) -> str | None:
    return value(folder, "rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")


def pinned_commit(folder: Path, commit: str, submodule: str) -> str | None:
    """The submodule's commit that `commit` pins, if it has one and the submodule has fetched it."""
    pinned = value(folder, "rev-parse", "--quiet", "--verify", f"{commit}:{submodule}")
    return commit_of(folder / submodule, pinned) if pinned else None


def merge_base(folder: Path) -> tuple[str | None, str | None]:
    """The default branch and the commit at which HEAD left it."""
    configured = value(folder, "config", "init.defaultBranch")
    for branch in filter(None, (*_DEFAULT_BRANCHES, configured)):
        if tip := commit_of(folder, branch):
            return branch, value(folder, "merge-base", "HEAD", tip)
    return None, None


def ignored_without_repository(folder: Path, files: Sequence[str]) -> set[str]:
    """Those of `files` that the .gitignore files of a folder without a repository rule out."""
    # git needs a repository to apply those rules, so a temporary empty one is used.
    with tempfile.TemporaryDirectory() as empty:
        run(Path(empty), "init", "--quiet", "--bare", "--template=")
        listed = b"".join(os.fsencode(f"./{path}\0") for path in files)
        command = (f"--git-dir={empty}", "--work-tree=.", "check-ignore", "-z", "--stdin")
        return {p.removeprefix("./") for p in paths(folder, *command, stdin=listed, ok=(0, 1))}
