"""What overhead.py measures, whichever program trains.

Megatron keeps its own training loop, so the measurement is a generator: it yields whenever it wants
one more step, and is sent the tokens that the step trained on.
"""

import shutil
import socket
import tempfile
from argparse import Namespace
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from benchmarks.hook.report import hardware, machine
from benchmarks.hook.timing import now, reset_peak_resident, resident_bytes
from scale_bema import BEMA, BEMAConfig
from scale_bema.averaging.average_set import AverageSet
from scale_bema.errors import InputError
from scale_bema.parallel import ranks
from scale_bema.train import malloc

T = TypeVar("T")
Steps = Generator[None, int, T]
Reading = dict[str, float]

WARM_UP_STEPS = 3
"""For compiling, the optimizer's state and the engine's traces."""
SETTLING_STEPS = 2
"""Not timed, at the start of each block: a new hook takes θ₀, and places its state."""


@dataclass(frozen=True)
class Job:
    """A model and its optimizer, ready to train."""

    label: str
    averages: AverageSet
    attach: Callable[[AverageSet], BEMA]
    tokenizer: Any


def check_length(steps_left: int, options: Namespace) -> None:
    """The job keeps its own schedule and data, which end with its last step."""
    blocks = 2 * options.pairs + 1
    needed = WARM_UP_STEPS + blocks * (SETTLING_STEPS + options.block_steps)
    if steps_left <= needed:
        raise InputError(
            f"The benchmark needs a job with more than {needed:,} steps left, and this one has "
            f"{steps_left:,}. Make it longer, or lower --pairs or --block_steps."
        )


def is_inside(path: str | None, folder: str | None) -> bool:
    return bool(path and folder and Path(path).resolve().is_relative_to(Path(folder).resolve()))


@contextmanager
def scratch_folder(report_dir: Path) -> Iterator[Path]:
    """For all that the job writes. It is removed afterwards."""
    made = tempfile.mkdtemp(prefix="scratch-", dir=report_dir) if ranks.rank() == 0 else ""
    try:
        folder = Path(ranks.broadcast_object(made))
        with ranks.raise_on_all_ranks():
            if not folder.is_dir():
                raise InputError(f"--report_dir must be shared: rank {ranks.rank()} has its own.")
        yield folder
    finally:
        if made:
            shutil.rmtree(made, ignore_errors=True)


class Meter:
    """The time, peak memory and traffic of work that all ranks do together. Linux only.

    Every rank makes one, and gets the same readings.
    """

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


def measure(job: Job, options: Namespace, scratch: Path) -> Steps[dict[str, Any]]:
    meter = Meter()
    yield from _train(WARM_UP_STEPS)
    pairs = []
    for number in range(options.pairs):
        _print_stage(f"pair {number + 1} of {options.pairs}")
        # The first place alternates too, so that a machine that speeds up favours neither side.
        order = ("without", "with") if number % 2 == 0 else ("with", "without")
        pair = {}
        for side in order:
            bema = _attach(job) if side == "with" else None
            pair[side] = yield from _block(meter, options.block_steps)
            if bema:
                bema.detach()
        pairs.append(pair)

    _print_stage("updates, swaps, saves and exports")
    bema = _attach(job, update_freq=1)
    updates, on_device = yield from _updates(bema, options.block_steps)
    calls = {
        "nothing": lambda: None,  # what the meter itself and other programs send
        "swap": partial(_swap, bema),
        "save": partial(bema.save, scratch / "written"),
        "export": partial(bema.export, scratch / "written", tokenizer=job.tokenizer),
    }
    readings = {
        name: [_call(meter, call, scratch / "written") for _ in range(options.repeats)]
        for name, call in calls.items()
    }
    [state_bytes] = ranks.all_reduce_max([bema.state_bytes])
    bema.detach()
    return {
        "label": options.label or job.label,
        "ranks": ranks.world_size(),
        "hosts": meter.hosts,
        "hardware": hardware(machine()),
        "state_bytes": state_bytes,
        "pairs": pairs,
        "update_seconds": updates,
        "update_device_seconds": on_device,
        "calls": readings,
    }


def _attach(job: Job, **changes: int) -> BEMA:
    """A hook whose averages start at once, even if the job's own would wait."""

    def changed(config: BEMAConfig) -> BEMAConfig:
        return replace(config, update_after=0, **changes)

    extra = {name: changed(config) for name, config in job.averages.extra.items()}
    bema = job.attach(AverageSet(changed(job.averages.main), extra))
    bema.restart()  # or it would take an optimizer that has stepped for a resume without its state
    return bema


def _train(steps: int) -> Steps[int]:
    """Returns the tokens."""
    tokens = 0
    for _ in range(steps):
        tokens += yield
    return tokens


def _block(meter: Meter, steps: int) -> Steps[Reading]:
    malloc.empty_cache()  # on a CPU, the last block's hook would otherwise stay resident
    yield from _train(SETTLING_STEPS)
    with meter.reading() as reading:
        tokens = yield from _train(steps)
    return reading | {"steps": steps, "tokens": tokens}


def _updates(bema: BEMA, steps: int) -> Steps[tuple[list[float], float]]:
    """The slowest rank's host time for each update, and its device's time for one."""
    yield from _train(SETTLING_STEPS - 1)
    # An update never waits for the device, so only a trace shows how long its kernels take.
    with torch.profiler.profile() as trace:
        yield from _train(1)
    labelled = (event for event in trace.events() if event.name == "bema.update")
    on_device = max((event.device_time_total / 1e6 for event in labelled), default=0.0)

    on_host = []
    for _ in range(steps):
        step, seconds = bema.step, bema.seconds
        yield from _train(1)
        if bema.step > step:  # an overflow skips the step, and its update
            on_host.append(bema.seconds - seconds)
    if not on_host:
        raise InputError("The optimizer skipped every step, so no update could be timed.")
    *on_host, on_device = ranks.all_reduce_max([*on_host, on_device])
    return on_host, on_device


def _swap(bema: BEMA) -> None:
    with bema.swapped():
        pass


def _call(meter: Meter, call: Callable[[], object], written: Path) -> Reading:
    with meter.reading() as reading:
        call()
    if ranks.rank() == 0 and written.exists():
        shutil.rmtree(written)
    return reading


def _print_stage(stage: str) -> None:
    if ranks.rank() == 0:
        print(f"Measuring {stage}.", flush=True)
