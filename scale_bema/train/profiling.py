"""Tracing a window of steps with torch.profiler, on chosen ranks."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scale_bema import file_names
from scale_bema.errors import InputError
from scale_bema.files import atomic_write

MAX_STEPS = 1000


@dataclass
class ProfileConfig:
    """A torch.profiler trace of a few steps, in the run's `profiles/`."""

    first_step: int | None = None
    """The first step to trace, counted from 1. Profiling is off without it."""
    steps: int = 3
    """How many steps to trace. A trace stays in memory until its last step."""
    ranks: list[int] = field(default_factory=lambda: [0])
    """The global ranks that trace, such as `[0,8]`. Each writes a file of its own."""

    def __post_init__(self) -> None:
        if self.first_step is not None and self.first_step < 1:
            raise InputError(f"profile.first_step counts from 1, and cannot be {self.first_step}.")
        if not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"profile.steps must be from 1 to {MAX_STEPS}, not {self.steps}.")
        if not self.ranks or min(self.ranks) < 0:
            raise InputError(f"profile.ranks must list ranks from 0 up, not {self.ranks}.")


class Profiler(ExitStack):
    """Enter it around the loop, and `step` around each step. An early exit saves the trace too."""

    def __init__(self, config: ProfileConfig, run: Path, rank: int, world_size: int) -> None:
        super().__init__()
        if max(config.ranks) >= world_size:
            raise InputError(
                f"profile.ranks has rank {max(config.ranks)}, and this job's last is "
                f"{world_size - 1}."
            )
        first = config.first_step if rank in config.ranks else None
        self._window = range(first, first + config.steps) if first else range(0)
        self._folder, self._rank = run / file_names.PROFILES, rank
        self._traced: list[int] = []

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        if number not in self._window:
            yield
            return
        from torch import profiler  # not at the top: reading settings must not wait for torch

        if not self._traced:
            profile = profiler.profile()
            with warnings.catch_warnings():  # about later cycles, of which there are none
                warnings.filterwarnings("ignore", ".*Profiler clears events")
                profile.start()
            self.callback(self._stop_and_save, profile)
        self._traced.append(number)
        with profiler.record_function(f"step {number}"):
            yield
        if number == self._window[-1]:
            self.close()

    def _stop_and_save(self, profile: Any) -> None:
        profile.stop()
        name = f"rank{self._rank}.steps{self._traced[0]}-{self._traced[-1]}.pt.trace.json.gz"
        try:
            with atomic_write(self._folder / name) as partial:
                profile.export_chrome_trace(str(partial))
        except (OSError, RuntimeError) as error:  # a failed trace must not end the run
            warnings.warn(f"The trace {self._folder / name} was not written: {error}", stacklevel=1)
