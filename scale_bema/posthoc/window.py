"""A power average of another γ, from those that a run's checkpoints hold.

Two of them, P_s and P_t, give the exact weighted mean of the steps between them:

    S = (P_t − q·P_s) / (1 − q)    with q = (s/t)^(γ+1)

The kept γ is the one that the run averaged with, and the wanted γ is `--gamma`. Each segment gets
the weight that the wanted γ gives its steps. Only the slope inside a segment stays that of the
kept γ. Steps are counted from the average's start.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch

from scale_bema.averaging.average_set import AverageSet, Choice, Progress
from scale_bema.averaging.blend import Blend
from scale_bema.averaging.config import BEMAConfig
from scale_bema.averaging.methods import Power, update_steps
from scale_bema.errors import InputError
from scale_bema.export.record import ExportRecord
from scale_bema.export.tensors import Tensors, specs_of
from scale_bema.hook import saved_state
from scale_bema.posthoc.megatron_names import padded_like
from scale_bema.posthoc.recipe import NEGLIGIBLE
from scale_bema.posthoc.stored import StoredState
from scale_bema.sharding.shard import LazyShard, Region

MIN_COVERAGE = 2 / 3
"""The least `Window.coverage` that is accepted."""
MIN_SHIFT = 1 / 3
"""The result's mean age must move this share of the way from the kept one to the wanted one."""


@dataclass(frozen=True)
class Window:
    """How closely the averages in some checkpoints can follow a wanted γ."""

    coefficients: dict[int, float]
    """The weight of each checkpoint's average, by its last update's step. Some may be negative."""
    coverage: float
    """The overlap, from 0 to 1, between the result's weights on the steps and the wanted ones."""
    age: float
    """The mean age of the result, in steps."""
    wanted_age: float
    kept_age: float

    @classmethod
    def of(cls, ends: Sequence[int], kept: float, wanted: float) -> "Window":
        """`ends` are the steps of the averages' last updates, oldest first."""
        last = ends[-1]
        steps = np.array(update_steps(last), dtype=np.float64)

        def profile(gamma: float, begin: int = 0, end: int = last) -> np.ndarray:
            """The weight of each update in an average of the steps from `begin` to `end`."""
            weights = np.diff((steps.clip(begin, end) / end) ** (gamma + 1))
            return weights / weights.sum()

        coefficients: dict[int, float] = defaultdict(float)
        result = np.zeros(len(steps) - 1)
        for begin, end in pairwise([0, *ends]):  # a segment, with S and q as at the top
            weight = (end / last) ** (wanted + 1) - (begin / last) ** (wanted + 1)
            q = (begin / end) ** (kept + 1)
            coefficients[end] += weight / (1 - q)
            coefficients[begin] -= weight * q / (1 - q)
            result += weight * profile(kept, begin, end)
        ages = (
            float(each @ (last - steps[1:])) for each in (result, profile(wanted), profile(kept))
        )
        used = {end: coefficients[end] for end in ends if abs(coefficients[end]) > NEGLIGIBLE}
        return cls(used, float(np.minimum(result, profile(wanted)).sum()), *ages)

    @property
    def is_usable(self) -> bool:
        left, whole = abs(self.age - self.wanted_age), abs(self.kept_age - self.wanted_age)
        return self.coverage >= MIN_COVERAGE and left <= (1 - MIN_SHIFT) * whole + 1e-6


@dataclass(frozen=True)
class Series:
    """One power average in a run's checkpoints, to be read with another γ."""

    method: Power
    states: Mapping[int, StoredState]
    """By the step of the average's last update, oldest first."""
    gamma: float

    @cached_property
    def window(self) -> Window:
        return Window.of([*self.states], self.method.config.gamma, self.gamma)

    def __str__(self) -> str:
        window = self.window
        return (
            f"{len(self.states)} checkpoint(s) of γ = {self.method.config.gamma:g} cover "
            f"{window.coverage:.0%} of the window of γ = {self.gamma:g}. Their result is "
            f"{window.age:,.1f} steps old on average, where that window is "
            f"{window.wanted_age:,.1f} and the kept one {window.kept_age:,.1f}."
        )

    def tensors(self) -> Tensors:
        """What the newest state would hold, had the run kept the wanted γ."""
        newest = self.states[max(self.states)].groups[self.method.key]
        terms = [
            (coefficient, padded_like(newest, self.states[end].groups[self.method.key]))
            for end, coefficient in self.window.coefficients.items()
        ]
        return {
            key: tensor._replace(read=partial(_combine, [(c, some[key]) for c, some in terms]))
            for key, tensor in newest.items()
        }

    def blend(
        self, averages: AverageSet, progress: Progress, choice: Choice
    ) -> tuple[Blend, ExportRecord]:
        """The blend that reads `tensors` at the newest state's step, and the result's record."""
        kept = averages.method(replace(choice, weights="power", average=self.method.average))
        clock, config = kept.clock(progress), replace(kept.config, gamma=self.gamma)
        assert clock is not None
        record = ExportRecord(
            "power",
            progress.step,
            shrink=choice.shrink,
            bema=config,
            checkpoints=[self.states[end].step for end in self.window.coefficients],
            coverage=self.window.coverage,
            run=progress.run,
        )
        return replace(kept, config=config).read("power", clock, choice.shrink), record


def best_series(
    state: StoredState, others: Iterable[StoredState], gamma: float, average: str | None
) -> Series:
    """The power average named `average`, or else the one that covers most of the window."""
    BEMAConfig(gamma=gamma)  # raises if γ is invalid
    averages, progress = saved_state.settings(state.meta, "power")
    powers = [
        method
        for method in averages.methods
        if isinstance(method, Power) and average in (None, method.average)
        if method.clock(progress)
    ]
    if not powers:
        raise InputError(
            f"--gamma needs a power average, and {state.path} has none"
            f"{f' named {average}' if average else ''}. `scale-bema average --method power` merges "
            f"the checkpoints' live weights."
        )
    states = [other for other in others if other.step < state.step] + [state]
    # An average that was added at a resume has not seen the start of the window.
    start = min(progress.origins[method.key] for method in powers)
    series = [
        Series(m, _of_one_run(m, states), gamma) for m in powers if progress.origins[m.key] == start
    ]
    best = max(series, key=lambda each: (each.window.is_usable, each.window.coverage))
    if not best.window.is_usable:
        is_shorter = gamma > best.method.config.gamma
        raise InputError(
            f"The checkpoints cannot give that window. {best} It takes checkpoints "
            f"{'closer together at the end' if is_shorter else 'from further back'}, or an extra "
            f"average with this γ in the run."
        )
    return best


def _of_one_run(method: Power, states: Sequence[StoredState]) -> dict[int, StoredState]:
    """The states of the same run, start and γ as the last one, by the step of their last update."""
    last = states[-1]
    like, ours = last.groups[method.key], saved_state.settings(last.meta, "power")[1]
    origin, found = ours.origins[method.key], {}
    for state in states:
        averages, progress = saved_state.settings(state.meta, "power")
        gammas = [m.config.gamma for m in averages.methods if m.key == method.key]
        run = progress.run or ours.run  # a state of an earlier release names none
        theirs = run, progress.origins.get(method.key), gammas
        if theirs != (ours.run, origin, [method.config.gamma]):
            continue
        has_same_tensors = specs_of(padded_like(like, state.groups[method.key])) == specs_of(like)
        if has_same_tensors and (end := method.last_update(progress.step - origin)):
            found[end] = state
    return dict(sorted(found.items()))


def _combine(terms: Sequence[tuple[float, LazyShard]], region: Region) -> torch.Tensor:
    """The coefficients add up to 1, so a sum of differences keeps a constant weight exact."""
    *earlier, (_, newest) = terms
    base = newest.read(region)
    moved = torch.zeros_like(base)
    for coefficient, tensor in earlier:
        moved.add_(tensor.read(region) - base, alpha=coefficient)
    return moved.add_(base)
