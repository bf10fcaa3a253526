"""Settings of a code snapshot."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from scale_bema.errors import InputError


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
