"""Timing a piece of work on every rank, and reading from the kernel what it made machines send."""

import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from scale_bema.parallel import ranks

# Long enough for a barrier's last packets and TCP's delayed acknowledgements to have left.
SETTLE_SECONDS = 0.3


@dataclass(frozen=True)
class Reading:
    """One rank's view, for one call of the work. The bytes are those of its whole machine."""

    host: str
    seconds: float
    cpu_seconds: float
    network_bytes: float
    loopback_bytes: float


def measure(work: Callable[[], object], repeats: int) -> list[Reading]:
    """Every rank's reading, on rank 0.

    A barrier at the end would itself be counted. So the ranks agree beforehand on a window in
    which they do nothing else, and try again with a longer one if a rank needed more.
    """
    _timed(work)
    window = 1.5 * repeats * ranks.all_reduce_max([_timed(work)[0]])[0]
    while True:
        dist.barrier()
        time.sleep(SETTLE_SECONDS)
        before = _sent()
        time.sleep(SETTLE_SECONDS)  # no rank may start before all have read their counters
        started = time.monotonic()
        times = [_timed(work) for _ in range(repeats)]
        needed = time.monotonic() - started
        time.sleep(max(0, window - needed) + SETTLE_SECONDS)
        after = _sent()
        time.sleep(SETTLE_SECONDS)
        if (slowest := ranks.all_reduce_max([needed])[0]) <= window + SETTLE_SECONDS / 2:
            break
        window = 1.5 * slowest
    medians = (statistics.median(column) for column in zip(*times, strict=True))
    sent = ((late - early) / repeats for early, late in zip(before, after, strict=True))
    return ranks.gather_object(Reading(socket.gethostname(), *medians, *sent))


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    started, cpu_started = time.perf_counter(), time.process_time()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, time.process_time() - cpu_started


def _sent() -> tuple[int, int]:
    """Bytes sent so far to other machines, and over loopback."""
    rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    sent = {name.strip(): int(counters.split()[8]) for name, counters in rows}
    loopback = sent.pop("lo", 0)
    # A bond, bridge or VLAN counts again what the card under it has sent.
    cards = [name for name in sent if not any(Path("/sys/class/net", name).glob("lower_*"))]
    # RDMA passes the kernel's interfaces by. Its ports count in words of four bytes.
    ports = Path("/sys/class/infiniband").glob("*/ports/*/counters/port_xmit_data")
    rdma = 4 * sum(int(port.read_text()) for port in ports)
    return sum(sent[name] for name in cards) + rdma, loopback
