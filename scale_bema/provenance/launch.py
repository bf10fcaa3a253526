"""What a process knows about its own launch."""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from scale_bema.provenance.redaction import redact, redact_command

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
_WANTED = ("Name: ", "Version: ")


def global_rank() -> int:
    """This process's rank in the whole job; 0 without a launcher."""
    # A process group that is already up knows best: `multiprocessing.spawn` sets no variable.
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
) -> dict[str, Any]:
    """The facts that can differ between two launches of the same code, without secrets."""
    return {
        "time": datetime.now(UTC).isoformat(timespec="microseconds"),
        "host": platform.node(),
        "cwd": str(Path.cwd()),
        "command": redact_command(sys.orig_argv if command is None else command),
        "config": redact(run_config),
        "layout": redact(layout),
    }


def package_versions() -> dict[str, str]:
    """Python's version and that of every installed distribution."""
    versions = {"python": platform.python_version()}
    for distribution in metadata.distributions():
        # Parsing only the headers skips the long descriptions, which is most of the time.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        lines = text.partition("\n\n")[0].splitlines()
        fields = dict(line.split(": ", 1) for line in lines if line.startswith(_WANTED))
        if len(fields) == len(_WANTED):
            # Of two copies, Python imports the first on its path.
            versions.setdefault(fields["Name"], fields["Version"])
    return dict(sorted(versions.items(), key=lambda item: item[0].lower()))
