"""The memory and time of a run's averages, from the bytes that they keep and update."""

import time
from dataclasses import dataclass

import torch

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.blend import THETA0, Update
from scale_bema.averaging.methods.base import Clock

FP32 = 4
# Two such tensors are far larger than a cache, and small enough for a login node.
_MEASURED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Machine:
    """Bandwidths in bytes a second."""

    memory: float
    """The memory that holds the masters, counting reads and writes."""
    link: float | None
    """Between that memory and the host's. None if they are one."""


@dataclass(frozen=True)
class Cost:
    """What the averages cost one rank."""

    beside_masters: int
    offloaded: int
    update_seconds: float
    """A step at which every average is updated."""
    step_seconds: float
    """The mean over all steps."""


def cost_of(
    averages: AverageSet, offload: str | None, elements: int, steps: int, machine: Machine
) -> Cost:
    offloaded = {
        n for n in averages.state_names if offload == "all" or (offload == "theta0" and n == THETA0)
    }

    def seconds(update: Update) -> float:
        read = {update.state, *update.target.terms}
        touched = [*read, update.state]  # the state is also written
        crossing = sum(name in offloaded for name in touched) / machine.link if machine.link else 0
        return FP32 * elements * (len(touched) / machine.memory + crossing)

    # An update moves the same bytes at any step, and every schedule is valid at a late one.
    updates = [
        (sum(map(seconds, method.updates(Clock(2**62, 0, 0)))), method.mean_interval(steps))
        for method in averages.methods
    ]
    return Cost(
        beside_masters=FP32 * elements * (len(averages.state_names) - len(offloaded)),
        offloaded=FP32 * elements * len(offloaded),
        update_seconds=sum(taken for taken, _ in updates),
        step_seconds=sum(taken / every for taken, every in updates),
    )


def measured_bandwidth(device: str) -> float:
    """The bytes a second that an update's `lerp_` moves, at the best of five tries."""
    state, target = torch.ones(2, _MEASURED_ELEMENTS, dtype=torch.float32, device=device)

    def seconds() -> float:
        started = time.perf_counter()
        state.lerp_(target, 0.1)
        if state.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return 3 * state.nbytes / min(seconds() for _ in range(5))
