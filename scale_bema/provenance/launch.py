"""What a process knows about its own launch."""

import os
import platform
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from scale_bema.provenance.redaction import redact

# Innermost launcher first: the ranks that torchrun or mpirun starts inside a Slurm job all
# inherit the SLURM_PROCID of the one task that started them.
_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
)


@dataclass(frozen=True)
class Launch:
    """What can differ between two launches of the same code, without secrets."""

    time: str
    host: str
    cwd: str
    command: list[str]
    config: dict[str, Any] | None
    layout: dict[str, Any] | None
    packages: dict[str, str] = field(default_factory=dict)


def global_rank() -> int:
    """This process's rank in the whole job; 0 without a launcher."""
    # Ask a running process group first: `multiprocessing.spawn` sets no rank variable.
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    for name in _RANK_VARIABLES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal():
            return int(value)
    return 0


def describe_launch(
    command: Sequence[str] | str | None = None,
    run_config: Mapping[str, Any] | None = None,
    layout: Mapping[str, Any] | None = None,
) -> Launch:
    words = shlex.split(command) if isinstance(command, str) else command
    return Launch(
        time=datetime.now(UTC).isoformat(timespec="microseconds"),
        host=platform.node(),
        cwd=str(Path.cwd()),
        command=redact([str(word) for word in (sys.orig_argv if words is None else words)]),
        config=redact(run_config),
        layout=redact(layout),
    )


def package_versions() -> dict[str, str]:
    """Python's version and that of every installed distribution."""
    versions = {"python": platform.python_version()}
    for distribution in metadata.distributions():
        # Parsing only the headers skips the long descriptions, which is most of the time.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        fields = dict(re.findall(r"(?m)^(Name|Version): (.*)", text.partition("\n\n")[0]))
        if len(fields) == 2:
            # Of two copies, Python imports the first on its path.
            versions.setdefault(fields["Name"], fields["Version"])
    return dict(sorted(versions.items(), key=lambda item: item[0].lower()))
