"""Which paths go into a snapshot: the user's settings, and our rules by name and place.

Paths are relative to the project's root.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.provenance.manifest import MANIFEST, RECORDS, SECRET
from scale_bema.provenance.secrets import Syntax
from scale_bema.provenance.store import STAGING_PREFIX

MB = 1_000_000

# Reasons for leaving a path out, as the manifest stores them.
OVER_FILE_CAP, OVER_TOTAL_CAP = SIZE_CAPS = ("larger than max_file_mb", "over max_total_mb")
BEHIND_LINK = "behind a link"
CACHE, ENVIRONMENT, SNAPSHOT = NEVER_CODE = ("cache", "virtual environment", "earlier snapshot")

# Kinds of files and folders, by name.
_SHELL = re.compile(r"(?i).*\.(sh|bash|zsh|slurm|sbatch|sub|pbs|mk)|(docker|make|just)file(\..*)?")
_CODE = re.compile(
    r"(?i).*\.(py|pyi|pyx|pxd|ipynb|c|cc|cpp|cxx|h|hpp|cu|cuh|hip|rs|go|jl|lua|r|js|ts|java|scala"
    r"|sql|proto|cmake|jinja2?|j2)"
)
_CONFIG = re.compile(
    r"(?i).*\.(ya?ml|json|json5|jsonnet|hjson|toml|ini|cfg|conf|gin|properties|xml)"
    r"|\.env\.(example|sample|template)"
)
# Env files may hold only plain settings, so a tracked one is judged by its contents.
_ENV = re.compile(
    r"(?i)(?P<private>\.env(rc)?|\.env[._-](?!example$|sample$|template$).*|\.deepspeed_env"
    r"|\.?(.*[._-])?(secrets?|credentials?|api[_-]?keys?)\.(sh|env))|.*\.env"
)
# Media and vocabularies look random by nature, so they are not scanned for random values.
_DATA = re.compile(
    r"(?i).*\.(png|jpe?g|gif|webp|ico|svg|pdf|ttf|otf|woff2?|wav|mp[34]|tiktoken|model|spm)"
    r"|(.*[._-])?(vocab\.(json|txt|bpe)|merges\.txt|(tokenizer|tekken)\.json|ignore-revs)"
)
_PROJECT_TEXT = re.compile(r"(?i).*\.(md|rst|txt|in|lock|typed)|\.git(ignore|modules)|hostfile")
_SECRET_FILES = re.compile(
    r"(?i).*\.(pem|key|p12|pfx|jks|keystore|ppk|kdbx|keytab|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|htpasswd|s3cfg|boto)|kubeconfig|kaggle\.json"
    r"|\.?(.*[._-])?(secrets?|credentials?|api[_-]?keys?)(\.(json|ya?ml|toml|ini|cfg|txt))?"
    r"|\.?((hf|wandb|github|access|auth)[_-])?(token|password)(\.txt)?|\.?wandb[_-]key(\.txt)?"
)
_SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".azure", ".secrets"}
_CACHES = re.compile(
    r"\.git|__pycache__|node_modules|\.(\w+_)?cache|\.hypothesis|\.ipynb_checkpoints|\.tox|\.nox"
    r"|.*\.egg-info"
)
_OUTPUT_FOLDERS = re.compile(r"outputs?|runs|results|logs|checkpoints|checkpoint-\d+|multirun")
_TRACKER_FOLDERS = re.compile(r"(.*/)?(wandb/(offline-)?run-[^/]*|mlruns|lightning_logs)")
_OUTPUT_FILES = re.compile(rf".*\.safetensors|.*tfevents.*|{re.escape(file_names.ATTEMPTS)}")


@dataclass
class SnapshotConfig:
    """The copy of the code that global rank 0 takes at each launch."""

    enabled: bool = True
    """Take a snapshot at each launch."""

    dir: str | None = None
    """Folder for snapshots. Default: $CODE_SNAPSHOT_DIRNAME, or else the run's `code/`."""

    include: list[str] = field(default_factory=list)
    """Folders and files to copy, relative to the project's root. Default: the whole project."""

    max_file_mb: float = 10.0
    """Larger files are left out and listed in the manifest."""

    max_total_mb: float = 200.0
    """Cap on all files together. Code is taken first, then the rest from small to large."""

    allow: list[str] = field(default_factory=list)
    """Files and folders to copy as they are, which would otherwise be redacted or left out."""

    def __post_init__(self) -> None:
        for name in ("max_file_mb", "max_total_mb"):
            if not getattr(self, name) > 0:
                raise InputError(f"A snapshot's {name} must be above 0, not {getattr(self, name)}.")
        for name, paths in (("include", self.include), ("allow", self.allow)):
            if isinstance(paths, str):
                raise InputError(f"A snapshot's {name} is a list: write [{paths!r}].")
            for path in map(PurePosixPath, paths):
                if path.is_absolute() or ".." in path.parts:
                    raise InputError(
                        f"A snapshot cannot {name} {str(path)!r}: name a path inside the project, "
                        "relative to its root."
                    )


def is_code(path: str) -> bool:
    name = path.rpartition("/")[2]
    return bool(_CODE.fullmatch(name) or _SHELL.fullmatch(name))


def is_private_env(path: str) -> bool:
    """Whether this is `.env` or a similar file, which usually holds one person's secrets."""
    env = _ENV.fullmatch(path.rpartition("/")[2])
    return bool(env and env["private"])


def syntax_of(path: str, data: bytes) -> Syntax:
    name = path.rpartition("/")[2]
    if _CODE.fullmatch(name):
        return "code"
    if _DATA.fullmatch(name):
        return "data"
    is_shell = _SHELL.fullmatch(name) or re.match(rb"#!.{0,40}sh\b", data)
    return "settings" if is_shell or _CONFIG.fullmatch(name) or _ENV.fullmatch(name) else "code"


def is_environment(folder: Path) -> bool:
    # Unlike Path.exists, os.access does not raise in a folder that we may not read.
    return any(os.access(folder / name, os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))


def is_snapshot(folder: Path) -> bool:
    return os.access(folder / MANIFEST, os.F_OK)


class PathFilter:
    """Decides which paths under `root` are left out of a snapshot, and why.

    It runs for every file, so it works on strings, which are far cheaper than `Path`s.
    """

    def __init__(self, root: Path, include: Sequence[str] = (), exclude: Sequence[Path] = ()):
        self.root = root
        self._include = tuple(f"{PurePosixPath(path)}/" for path in include)
        excluded = (Path(path).expanduser().resolve() for path in exclude)
        # An output folder that holds the whole project, such as ".", excludes nothing.
        self._exclude = {p.relative_to(root).as_posix() for p in excluded if root in p.parents}
        # Cached, since these query the file system and are called for every file below a folder.
        self._skipped_folder = cache(self._find_skipped_folder)
        self._output_folder = cache(self._find_output_folder)

    def includes(self, path: str) -> bool:
        """Whether `path` is inside an included path, or is a folder above one."""
        if not self._include or "./" in self._include:
            return True
        path = path.removesuffix("/") + "/"
        return path.startswith(self._include) or any(p.startswith(path) for p in self._include)

    def skip_reason(self, path: str, *, tracked: bool) -> tuple[str, str] | None:
        """What to skip (`path`, or a whole folder above it) and why. None keeps the file."""
        folder, _, name = path.rpartition("/")
        if skipped := self._skipped_folder(folder):
            # A tracked file is listed by its own path, since the user may expect it in the copy.
            return (path, skipped[1]) if tracked else skipped
        if path in self._exclude:
            return path, "output"
        if _SECRET_FILES.fullmatch(name) or (not tracked and is_private_env(name)):
            return path, SECRET
        if tracked or is_code(path):
            return None
        if outputs := self._output_folder(folder):
            return outputs, "output"
        return None if self._is_source(path, name) else (path, "not source or config")

    def folder_skip_reason(self, folder: str) -> str | None:
        full, name = self.root / folder, folder.rpartition("/")[2]
        if folder in self._exclude or _TRACKER_FOLDERS.fullmatch(folder):
            return "output"
        if _CACHES.fullmatch(name):
            return CACHE
        if name in _SECRET_FOLDERS:
            return SECRET
        if os.path.islink(full):  # noqa: PTH114 (Path.is_symlink raises in an unreadable folder)
            return BEHIND_LINK
        if is_environment(full) or name == "site-packages":
            return ENVIRONMENT
        if is_snapshot(full) or name.startswith(STAGING_PREFIX) or folder == RECORDS:
            return SNAPSHOT
        return None

    def _find_skipped_folder(self, folder: str) -> tuple[str, str] | None:
        """The outermost skipped folder at or above `folder`, and why it is skipped."""
        if not folder:
            return None
        if outer := self._skipped_folder(folder.rpartition("/")[0]):
            return outer
        reason = self.folder_skip_reason(folder)
        return (f"{folder}/", reason) if reason else None

    def _find_output_folder(self, folder: str) -> str | None:
        """The outermost folder at or above `folder` that holds a run's outputs."""
        if not folder:
            return None
        parent, _, name = folder.rpartition("/")
        if outer := self._output_folder(parent):
            return outer
        _, _, names = next(os.walk(self.root / folder), ("", [], []))
        # A folder such as configs/runs/ holds settings.
        by_name = _OUTPUT_FOLDERS.fullmatch(name) and not folder.startswith("conf")
        return f"{folder}/" if by_name or any(map(_OUTPUT_FILES.fullmatch, names)) else None

    def _is_source(self, path: str, name: str) -> bool:
        if _CONFIG.fullmatch(name) or _PROJECT_TEXT.fullmatch(name) or _ENV.fullmatch(name):
            return True
        full = self.root / path
        is_script = not full.suffix and os.access(full, os.X_OK)
        return f"{path}/" in self._include or is_script or full.is_symlink()
