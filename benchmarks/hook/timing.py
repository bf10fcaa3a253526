"""Measures of time and memory that a busy machine disturbs as little as possible."""

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Trial = Callable[[], float]
"""Does the work once and returns its seconds."""


def timed(work: Callable[[], object]) -> Trial:
    def trial() -> float:
        started = now()
        work()
        return now() - started

    return trial


def now() -> float:
    """The time at which all work that was asked for has been done."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved(trials: Mapping[str, Trial], rounds: int) -> dict[str, list[float]]:
    """Run the trials in turns, so that all meet the same load. The first round only warms up."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    gc.collect()
    gc.freeze()  # or a collection walks all that the engines imported, inside some trial
    try:
        for _ in range(rounds + 1):
            for name, trial in trials.items():
                samples[name].append(trial())
    finally:
        gc.unfreeze()
    return {name: seconds[1:] for name, seconds in samples.items()}


def bare_add(elements: int, device: str = "cpu") -> Trial:
    """The limit for an update: one in-place `add_` of two flat fp32 tensors."""
    total, term = torch.ones(elements, device=device), torch.ones(elements, device=device)
    return timed(lambda: total.add_(term))


def extra_mib(work: Callable[[], object]) -> float:
    """How far resident memory rises during `work`. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or `work` could hide in memory that was freed before
    reset_peak_resident()
    before = resident_bytes("VmRSS")
    work()
    return (resident_bytes("VmHWM") - before) / 2**20


def reset_peak_resident() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def resident_bytes(field: str) -> int:
    """VmRSS is the present figure, and VmHWM the peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
