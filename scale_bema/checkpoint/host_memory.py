"""How much memory this process can still take, on Linux."""

import math
import re
from pathlib import Path

MEMINFO, MEMBERSHIP, CGROUPS = (
    Path("/proc/meminfo"),
    Path("/proc/self/cgroup"),
    Path("/sys/fs/cgroup"),
)

_CONTROLLERS = {
    "": ("memory.max", "memory.current", ""),  # cgroup version 2
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""The files of a cgroup's limit and usage, and the prefix of its subtree's `memory.stat` lines."""


def available() -> float:
    """Bytes, counting the page cache as free. Infinite where the system does not say."""
    if not MEMINFO.exists():
        return math.inf
    room = [1024 * _sum_of("MemAvailable:", MEMINFO)]
    # Slurm and containers kill a job at its cgroup's limit, however much the machine has left.
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CONTROLLERS:
            own = Path(path.lstrip("/"))
            room += [_room_in(CGROUPS / controller / at, controller) for at in (own, *own.parents)]
    return min(room)


def _room_in(cgroup: Path, controller: str) -> float:
    limit, usage, prefix = _CONTROLLERS[controller]
    if not (cgroup / limit).exists() or (most := (cgroup / limit).read_text().strip()) == "max":
        return math.inf
    cached = _sum_of(f"{prefix}(?:in)?active_file", cgroup / "memory.stat")
    return int(most) - int((cgroup / usage).read_text()) + cached


def _sum_of(name: str, path: Path) -> float:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)))
