"""The memory and time of a run's averages, from the bytes that they keep and move."""

import time
from dataclasses import dataclass

import torch

from scale_bema.averaging.average_set import AverageSet
from scale_bema.averaging.methods import THETA0, Move

FP32 = 4
# Two such tensors are far larger than a cache, and small enough for a login node.
_MEASURED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Machine:
    """Bandwidths in bytes a second."""

    memory: float
    """Of the memory that holds the masters, reads and writes together."""
    link: float | None
    """Between that memory and the host's. None if they are one."""


@dataclass(frozen=True)
class Cost:
    """Of one rank."""

    beside_masters: int
    offloaded: int
    update_seconds: float
    """With every average due at once."""
    step_seconds: float
    """The mean over all steps."""


def cost_of(family: AverageSet, offload: str | None, elements: int, machine: Machine) -> Cost:
    away = {n for n in family.kept if offload == "all" or (offload == "theta0" and n == THETA0)}

    def seconds(move: Move) -> float:
        touched = [*{move.state, *move.toward.terms}, move.state]  # each read, then one written
        crossing = sum(name in away for name in touched) / machine.link if machine.link else 0
        return FP32 * elements * (len(touched) / machine.memory + crossing)

    updates = [
        (sum(map(seconds, family.rule(name).moves(c.update_after + c.update_freq))), c.update_freq)
        for name, c in family.configs.items()
    ]
    return Cost(
        beside_masters=FP32 * elements * (len(family.kept) - len(away)),
        offloaded=FP32 * elements * len(away),
        update_seconds=sum(taken for taken, _ in updates),
        step_seconds=sum(taken / every for taken, every in updates),
    )


def measured_bandwidth(device: str) -> float:
    """Of the operation that an update makes, at the best of five tries."""
    state, target = torch.ones(2, _MEASURED_ELEMENTS, dtype=torch.float32, device=device)

    def seconds() -> float:
        started = time.perf_counter()
        state.lerp_(target, 0.1)
        if state.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return 3 * state.nbytes / min(seconds() for _ in range(5))
