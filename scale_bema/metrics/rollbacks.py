"""Tells a rollback from a late evaluation. Both log steps that lie behind the end of a curve.

Training repeats its old points one after another, where an evaluation picks a few checkpoints.
The logger and `scale-bema metrics dump` share these rules:

- A *main curve* has more than half as many points as the longest curve.
- The run has gone back if all main curves are logged again and one repeats 2 points in a row.
- Any other curve has gone back if it repeats 10 points in a row.
- Anything less is a late evaluation, which replaces only the steps that it logs.
"""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

from scale_bema.errors import InputError

if TYPE_CHECKING:
    import numpy as np

_Steps: TypeAlias = "Sequence[int] | np.ndarray"
_Tag = TypeVar("_Tag", str, int)

_REPEATS_OF_A_MAIN_CURVE = 2
_REPEATS_OF_ANOTHER_CURVE = 10
_GAPS_OF_A_MAIN_CURVE = 4
_STEPS_COMPARED = 100  # A rollback shows early, and this bounds the cost of each check.


class Rollback(NamedTuple):
    step: int
    """The first step that is abandoned."""
    tags: frozenset[str] | None = None
    """The tags that have gone back, or None if the whole run has."""
    first_call: int = 0
    """Which call of `RollbackDetector.add` was the first after going back, counted from 0."""

    def abandons(self, tag: str, step: int) -> bool:
        return step >= self.step and (self.tags is None or tag in self.tags)


def main_curves(lengths: Mapping[_Tag, int]) -> set[_Tag]:
    """`lengths` has the number of points of each tag."""
    longest = max(lengths.values(), default=0)
    return {tag for tag, length in lengths.items() if 2 * length > longest}


def has_all_main_curves(tags: Collection[_Tag], lengths: Mapping[_Tag, int]) -> bool:
    """All are required, since an evaluation may log every main curve but the training loss."""
    return bool(lengths) and main_curves(lengths).issubset(tags)


def rollback_step(old: _Steps, new: _Steps, *, is_main: bool) -> int | None:
    """The step from which a curve's `new` steps replace its `old` ones, or None. Both must rise."""
    needed = _REPEATS_OF_A_MAIN_CURVE if is_main else _REPEATS_OF_ANOTHER_CURVE
    new = new[:_STEPS_COMPARED]
    places = (bisect.bisect_left(old, step) for step in new)
    repeated = [i for i, step in zip(places, new, strict=True) if i < len(old) and old[i] == step]
    for first, last in zip(repeated, repeated[needed - 1 :], strict=False):
        if last - first == needed - 1:
            # The old point before the repeats is the last one that is kept.
            return next(step for step in new if first == 0 or step > old[first - 1])
    return None


class RollbackDetector:
    """Applies this module's rules to a logger's points as they arrive."""

    def __init__(self) -> None:
        self.calls = 0
        self.has_trained = False
        """Whether this attempt has logged a step past the end of the run."""
        self._steps: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        # For each tag, its latest rising run of steps behind the curve's end, and the call at which
        # that began. They move to `_steps` once they stop rising, which rules out a rollback.
        self._late: dict[str, list[int]] = {}
        self._late_since: dict[str, int] = {}
        # The current step and its first call: one step may be logged in several calls.
        self._step, self._step_since = -1, 0

    def add(self, step: int, tags: Iterable[str]) -> bool:
        """Record one call of the logger. Returns whether it replaces an earlier value."""
        if step != self._step:
            self._step, self._step_since = step, self.calls
        self.calls += 1
        replaces = [self._add_point(step, tag) for tag in tags]
        return any(replaces)

    def add_if_new(self, step: int, tag: str) -> bool:
        """Record a point that cannot be a rollback. Returns False if the tag has that step."""
        steps = self._steps[tag]
        place = bisect.bisect_left(steps, step)
        if step in steps[place : place + 1] or step in self._late.get(tag, ()):
            return False
        steps.insert(place, step)
        return True

    def find_rollback(self, tags: Iterable[str]) -> Rollback | None:
        """The rollback that the points just added for `tags` reveal, if any."""
        late_now = self._late.keys() & tags
        if not late_now:
            return None
        lengths = {tag: len(steps) for tag, steps in self._steps.items()}
        whole_run = has_all_main_curves(self._late, lengths)
        deciding = main_curves(lengths) if whole_run else late_now
        cuts = {}
        for tag in deciding & late_now:
            late = self._late[tag][-_STEPS_COMPARED:]
            if (step := rollback_step(self._steps[tag], late, is_main=whole_run)) is not None:
                cuts[tag] = step
            elif whole_run and self._went_back_onto_other_steps(tag, late):
                cuts[tag] = late[0]
        if not cuts:
            return None
        first_call = min(self._late_since[tag] for tag in deciding)
        return Rollback(min(cuts.values()), None if whole_run else frozenset(cuts), first_call)

    def _add_point(self, step: int, tag: str) -> bool:
        steps = self._steps[tag]
        if late := self._late.get(tag):
            if step == late[-1]:
                return True
            if not late[-1] < step <= steps[-1]:  # Those steps were a late evaluation.
                del self._late_since[tag]
                for late_step in self._late.pop(tag):
                    self.add_if_new(late_step, tag)
        if not steps or step > steps[-1]:
            steps.append(step)
            return False
        if step < steps[-1] or tag in self._late:
            self._late.setdefault(tag, []).append(step)
            self._late_since.setdefault(tag, self._step_since)
        return steps[bisect.bisect_left(steps, step)] == step

    def _went_back_onto_other_steps(self, tag: str, late: Sequence[int]) -> bool:
        """A main curve has also gone back if it is logged in 4 different gaps of its old points.

        If this attempt has logged no new step, it may be an evaluation script, so this raises.
        """
        gaps = {bisect.bisect_left(self._steps[tag], step) for step in late}
        if len(gaps) < _GAPS_OF_A_MAIN_CURVE:
            return False
        if self.has_trained:
            return True
        raise InputError(
            f"{tag} is logged among the run's own points from step {late[0]} on. For a restart, "
            f"give MetricLogger its resume_step. For an evaluation, use another tag."
        )
