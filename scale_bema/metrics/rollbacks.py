"""Tells a run that has gone back from a late evaluation, for the logger and for the dump.

Both log steps that a curve has already. Training goes over its curves point by point, where an
evaluation picks some checkpoints, and leaves the run's main curves alone.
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
Tag = TypeVar("Tag", str, int)

# How many repeated points show that a run has gone back.
_SUCCESSIVE_OF_A_MAIN_CURVE = 2
_SUCCESSIVE_OF_ANOTHER_CURVE = 10
_PASSED_OF_A_MAIN_CURVE = 4  # When it logs at other steps than before.
_STEPS_COMPARED = 100  # It shows within so many points, or not at all.


def frequent_tags(points: Mapping[Tag, int]) -> set[Tag]:
    """Those with more than half as many points as the longest curve."""
    longest = max(points.values(), default=0)
    return {tag for tag, count in points.items() if 2 * count > longest}


def are_main_curves(tags: Collection[Tag], points: Mapping[Tag, int]) -> bool:
    """All of the frequent tags: an evaluation may log most of them, but not the training loss."""
    return bool(points) and frequent_tags(points).issubset(tags)


def first_superseded(old: _Steps, new: _Steps, *, main: bool) -> int | None:
    """The step from which a curve's `new` points supersede its `old` ones. Both must rise.

    None if the new points are a late evaluation, which replaces only the steps that it logs.
    """
    new = new[:_STEPS_COMPARED]
    places = (bisect.bisect_left(old, step) for step in new)
    repeated = [i for i, step in zip(places, new, strict=True) if i < len(old) and old[i] == step]
    needed = _SUCCESSIVE_OF_A_MAIN_CURVE if main else _SUCCESSIVE_OF_ANOTHER_CURVE
    for first, last in zip(repeated, repeated[needed - 1 :], strict=False):
        if last - first == needed - 1:
            return next(step for step in new if not first or step > old[first - 1])
    return None


class Rollback(NamedTuple):
    step: int
    """The first that is superseded."""
    tags: frozenset[str] | None = None
    """None if the whole run has gone back."""
    since: int = 0
    """The first call of `Curves.add` that came after going back, counted from 0."""

    def abandons(self, tag: str, step: int) -> bool:
        return step >= self.step and (self.tags is None or tag in self.tags)


class Curves:
    """Follows a logger's points as they come, and notices when it goes back."""

    def __init__(self) -> None:
        self.calls = 0
        self._step, self._step_since = -1, 0
        self._steps: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._behind: dict[str, list[int]] = {}
        """A tag's latest steps, while they rise within its curve. They are not yet in `_steps`."""
        self._behind_since: dict[str, int] = {}
        self.has_trained = False
        """Whether this logger has added to the end of the run, and has not only opened it."""

    def add(self, step: int, tags: Iterable[str]) -> bool:
        """Returns whether one of the tags had this step already."""
        if step != self._step:
            self._step, self._step_since = step, self.calls
        repeats = False
        for tag in tags:
            steps = self._steps[tag]
            if behind := self._behind.get(tag):
                if step == behind[-1]:
                    repeats = True
                    continue
                if not behind[-1] < step <= steps[-1]:
                    self._settle(tag)
            if not steps or step > steps[-1]:
                steps.append(step)
                continue
            repeats |= steps[bisect.bisect_left(steps, step)] == step
            if step < steps[-1] or tag in self._behind:
                self._behind.setdefault(tag, []).append(step)
                self._behind_since.setdefault(tag, self._step_since)
        self.calls += 1
        return repeats

    def rollback(self, tags: Iterable[str]) -> Rollback | None:
        """What the latest points of `tags` have turned out to supersede."""
        if not (behind := self._behind.keys() & tags):
            return None
        points = {tag: len(steps) for tag, steps in self._steps.items()}
        main = are_main_curves(self._behind, points)
        witnesses = frequent_tags(points) & self._behind.keys() if main else behind
        found = {}
        for tag in witnesses & behind:
            latest = self._behind[tag][-_STEPS_COMPARED:]
            if (step := first_superseded(self._steps[tag], latest, main=main)) is not None:
                found[tag] = step
            elif main and self._passes_its_points(tag, latest):
                found[tag] = latest[0]
        if not found:
            return None
        since = min(self._behind_since[tag] for tag in witnesses)
        return Rollback(min(found.values()), None if main else frozenset(found), since)

    def insert(self, step: int, tag: str) -> bool:
        """Add a point that is no sign of going back. Returns whether it is a new one."""
        steps = self._steps[tag]
        place = bisect.bisect_left(steps, step)
        if step in steps[place : place + 1] or step in self._behind.get(tag, ()):
            return False
        steps.insert(place, step)
        return True

    def _passes_its_points(self, tag: str, new: Sequence[int]) -> bool:
        if len({bisect.bisect_left(self._steps[tag], s) for s in new}) < _PASSED_OF_A_MAIN_CURVE:
            return False
        if self.has_trained:
            return True
        raise InputError(
            f"{tag} is logged among the run's own points from step {new[0]} on. For a restart, "
            f"give MetricLogger its resume_step. For an evaluation, use another tag."
        )

    def _settle(self, tag: str) -> None:
        self._behind_since.pop(tag, None)
        for step in self._behind.pop(tag, []):
            self.insert(step, tag)
