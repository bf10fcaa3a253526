"""The time, peak memory and traffic of work that all ranks do together. Linux only."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.hook.timing import now, reset_peak_resident, resident_bytes
from scale_bema.parallel import ranks

Reading = dict[str, float]


class Meter:
    """Every rank makes one, and gets the same readings."""

    def __init__(self) -> None:
        hosts = ranks.broadcast_object(ranks.gather_object(socket.gethostname()))
        self.hosts = len(set(hosts))
        # The kernel counts the bytes of a whole machine, so only one rank of each reports them.
        self._counts_bytes = hosts.index(hosts[ranks.rank()]) == ranks.rank()

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        """Filled in at the block's end, with the worst rank's time and memory and all traffic."""
        reading: Reading = {}
        _reset_peak()
        _wait_for_all()
        sent_before = _sent_bytes()
        _wait_for_all()  # no rank may send before all have read their counters
        started = now()
        yield reading
        seconds, peak = ranks.all_reduce_max([now() - started, _peak_bytes()])
        sent = _sent_bytes() - sent_before if self._counts_bytes else 0
        reading.update(seconds=seconds, peak_bytes=peak, sent_bytes=ranks.all_reduce_sum([sent])[0])


def _wait_for_all() -> None:
    ranks.all_reduce_max([0])  # unlike NCCL's barrier, it also holds the host up


def _reset_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        reset_peak_resident()


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resident_bytes("VmHWM")


def _sent_bytes() -> int:
    """What this machine has sent so far, over loopback too. NVLink has no such counter."""
    rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    sent = {name.strip(): int(counters.split()[8]) for name, counters in rows}
    # A bond, bridge or VLAN counts again what the card under it has sent.
    cards = [name for name in sent if not any(Path("/sys/class/net", name).glob("lower_*"))]
    # RDMA passes the kernel's interfaces by. Its ports count in words of four bytes.
    ports = Path("/sys/class/infiniband").glob("*/ports/*/counters/port_xmit_data")
    return sum(sent[name] for name in cards) + 4 * sum(int(port.read_text()) for port in ports)
