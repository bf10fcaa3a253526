"""Which paths may go into a snapshot, judged by name and place. Paths are relative to the root."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from scale_bema import file_names
from scale_bema.provenance.manifest import MANIFEST, RECORDS
from scale_bema.provenance.store import STAGING_PREFIX

_SHELL = re.compile(r"(?i).*\.(sh|bash|zsh|slurm|sbatch|sub|pbs|mk)|(docker|make|just)file(\..*)?")
_CODE = re.compile(
    r"(?i).*\.(py|pyi|pyx|pxd|ipynb|c|cc|cpp|cxx|h|hpp|cu|cuh|hip|rs|go|jl|lua|r|js|ts|java|scala"
    r"|sql|proto|cmake|jinja2?|j2)"
)
_CONFIG = re.compile(
    r"(?i).*\.(ya?ml|json|json5|jsonnet|hjson|toml|ini|cfg|conf|gin|properties|xml)"
    r"|\.env\.(example|sample|template)"
)
_PROJECT_TEXT = re.compile(r"(?i).*\.(md|rst|txt|in|lock|typed)|\.git(ignore|modules)|hostfile")
_SECRET = re.compile(
    r"(?i)\.env(rc)?|\.env[._-](?!example$|sample$|template$).*|.*\.env|\.deepspeed_env"
    r"|.*\.(pem|key|p12|pfx|jks|keystore|ppk|kdbx|keytab|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|htpasswd|s3cfg|boto)|kubeconfig|kaggle\.json"
    r"|\.?(.*[._-])?(secrets?|credentials?|api[_-]?keys?)(\.(json|ya?ml|toml|ini|cfg|txt|sh))?"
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


def is_code(path: str) -> bool:
    name = PurePosixPath(path).name
    return bool(_CODE.fullmatch(name) or _SHELL.fullmatch(name))


def is_settings(path: str) -> bool:
    """Whether a bare word in this file is a value, as in YAML or shell, and not a variable."""
    name = PurePosixPath(path).name
    return bool(_CONFIG.fullmatch(name) or _SHELL.fullmatch(name))


def is_environment(folder: Path) -> bool:
    # Unlike Path.exists, os.access does not raise in a folder that we may not read.
    return any(os.access(folder / name, os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))


def is_snapshot(folder: Path) -> bool:
    return os.access(folder / MANIFEST, os.F_OK)


class PathFilter:
    """Decides which paths under `root` are left out of a snapshot, and why."""

    def __init__(self, root: Path, include: Sequence[str] = (), exclude: Sequence[Path] = ()):
        self.root = root
        self._include = [PurePosixPath(path) for path in include]
        excluded = (Path(path).expanduser().resolve() for path in exclude)
        # An output folder that holds the whole project, such as ".", excludes nothing.
        self._exclude = {path for path in excluded if not root.is_relative_to(path)}
        # Asked for every file below a folder, and each answer takes calls to the file system.
        self.folder_skip_reason = cache(self._folder_skip_reason)
        self._is_output_folder = cache(self._holds_outputs)

    def includes(self, path: str) -> bool:
        """Whether `path` is inside an included path, or on the way to one."""
        pure = PurePosixPath(path)
        return not self._include or any(
            pure.is_relative_to(part) or part.is_relative_to(pure) for part in self._include
        )

    def skip_reason(self, path: str, *, tracked: bool) -> tuple[str, str] | None:
        """What to skip (`path`, or a whole folder above it) and why. None keeps the file."""
        pure = PurePosixPath(path)
        for folder in reversed(pure.parents[:-1]):
            if reason := self.folder_skip_reason(folder):
                return f"{folder}/", reason
        if _SECRET.fullmatch(pure.name):
            return path, "secret"
        if self.root / pure in self._exclude:
            return path, "output"
        if tracked or is_code(path):
            return None
        for folder in reversed(pure.parents[:-1]):
            if self._is_output_folder(folder):
                return f"{folder}/", "output"
        return None if self._is_source(pure) else (path, "not source or config")

    def _folder_skip_reason(self, folder: PurePosixPath) -> str | None:
        full = self.root / folder
        if full in self._exclude or _TRACKER_FOLDERS.fullmatch(str(folder)):
            return "output"
        if _CACHES.fullmatch(folder.name):
            return "cache"
        if folder.name in _SECRET_FOLDERS:
            return "secret"
        if os.path.islink(full):  # noqa: PTH114 (Path.is_symlink raises in an unreadable folder)
            return "behind a link"
        if is_environment(full) or folder.name == "site-packages":
            return "virtual environment"
        if is_snapshot(full) or folder.name.startswith(STAGING_PREFIX) or str(folder) == RECORDS:
            return "earlier snapshot"
        return None

    def _holds_outputs(self, folder: PurePosixPath) -> bool:
        _, _, names = next(os.walk(self.root / folder), ("", [], []))
        by_name = _OUTPUT_FOLDERS.fullmatch(folder.name) and not folder.parts[0].startswith("conf")
        return bool(by_name or any(map(_OUTPUT_FILES.fullmatch, names)))

    def _is_source(self, path: PurePosixPath) -> bool:
        if _CONFIG.fullmatch(path.name) or _PROJECT_TEXT.fullmatch(path.name):
            return True
        full = self.root / path
        is_script = not path.suffix and os.access(full, os.X_OK)
        return path in self._include or is_script or full.is_symlink()
