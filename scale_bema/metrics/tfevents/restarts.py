"""Which points of a run a restart abandons.

Several jobs may log into one folder, such as a trainer and its evaluator, and an event file does
not name its job. The tags tell: a job that restarts logs what it logged before.
"""

from collections.abc import Sequence
from string import digits

import numpy as np

from scale_bema.metrics.tfevents.scalars import RESTART, EventFile

_NEVER = np.iinfo(np.int64).max


class Writer:
    """One event file, and what later restarts have made of its events."""

    def __init__(self, file: EventFile) -> None:
        self.file = file
        self.is_point = file.tag != RESTART
        cuts = np.where(self.is_point, _NEVER, file.step)
        self.kept = file.step < np.minimum.accumulate(cuts[::-1])[::-1]
        """Points that no restart marker abandons. The file's own markers are applied here."""
        self.stale = np.zeros_like(self.kept)
        """Points within the steps that a later attempt went over again without a marker."""
        self.last_step = file.step.max()
        tags, counts = np.unique(file.tag[self.is_point], return_counts=True)
        self.tags = set(tags.tolist())
        self._usual_tags = set(tags[2 * counts > counts.max(initial=0)].tolist())

    def is_same_job(self, later_tags: set[int]) -> bool:
        """Most, not any: different jobs may share a tag such as `epoch`."""
        return 2 * len(self._usual_tags & later_tags) > len(self._usual_tags)


def apply_restarts(writers: Sequence[Writer]) -> list[str]:
    """Updates `kept` and `stale` of one run's writers, given oldest first. Returns warnings."""
    warnings = []
    tag_count = 1 + max(writer.file.tag.max(initial=0) for writer in writers)
    began = _first_steps(writers, np.full(tag_count, -1))
    for number, writer in enumerate(writers):
        earlier, file = writers[:number], writer.file
        if writer.is_point.all():
            _apply_rewind(writer, earlier, began)
        for marker in np.flatnonzero(~writer.is_point):
            step, time = file.step[marker], file.time[marker]
            reached = [old for old in earlier if old.last_step >= step and old.tags]
            tags = writer.tags or _tags_of_only_job(writer, reached)
            if tags is None:
                warnings.append(
                    f"{file.path} restarts at step {step} and has no scalar that tells which job "
                    f"it belongs to, so nothing is dropped for it."
                )
                continue
            for old in reached:
                _apply_marker(old, tags, step, _NEVER if _lingered(old, writer, step) else time)
    return warnings


def _apply_marker(old: Writer, tags: set[int], step: int, time: float) -> None:
    abandoned = (old.file.step >= step) & (old.file.time <= time)
    if not old.is_same_job(tags):
        abandoned &= np.isin(old.file.tag, list(tags))
    old.kept &= ~abandoned


def _lingered(old: Writer, new: Writer, step: int) -> bool:
    """Whether points that `old` logged after the marker are abandoned too.

    A replaced job may take a while to die, and its node's clock may be ahead. But a writer that
    outlasts the new one was not replaced, and one that restarted there too is another rank.
    """
    restarted_too = (old.file.step[~old.is_point] >= step).any()
    ended_first = old.file.time[-1] < new.file.time[-1]
    return ended_first and old.is_same_job(new.tags) and not restarted_too


def _tags_of_only_job(new: Writer, earlier: Sequence[Writer]) -> set[int] | None:
    """The tags of the job that `new` restarts before it has logged any. None if several could."""
    ended = [old for old in earlier if old.file.time[-1] <= new.file.time[0]]
    ended = [old for old in ended if _name_suffix(old) == _name_suffix(new)] or ended
    if not ended:
        return set()
    tags = ended[-1].tags
    return tags if all(old.is_same_job(tags) for old in ended) else None


def _name_suffix(writer: Writer) -> str:
    """What `filename_suffix=` added after the counter that ends a file's name."""
    return writer.file.path.suffix.lstrip("." + digits)


def _apply_rewind(new: Writer, earlier: Sequence[Writer], began: np.ndarray) -> None:
    """A restart without a marker shows as a curve that begins with two steps logged before.

    One repeated step is not enough: that is also how a checkpoint is evaluated again. Points
    beyond the new curve's end stay, since without a marker nothing says that it will get there.
    `began` has the first step of each tag in the whole run.
    """
    first = _first_steps([new], np.full(len(began), -1))
    second = _first_steps([new], first)
    last = np.full(len(began), -1)
    np.maximum.at(last, new.file.tag[new.is_point], new.file.step[new.is_point])
    lowest, start = second.min(), new.file.time[0]
    for old in (old for old in earlier if old.last_step >= lowest and old.file.time[-1] <= start):
        tag, step = old.file.tag, old.file.step
        repeats = (tag[old.is_point & (step == steps[tag])] for steps in (first, second))
        rewound = np.intersect1d(*repeats)
        old.stale |= np.isin(tag, rewound) & (step > first[tag]) & (step <= last[tag])
        # Some tags, such as a monitor's, start over at each launch and say nothing of the others.
        resumed = rewound[first[rewound] > began[rewound]]
        if len(resumed) and old.is_same_job(new.tags):
            old.stale |= (step > first[resumed].max()) & (step <= last[resumed].max())


def _first_steps(writers: Sequence[Writer], after: np.ndarray) -> np.ndarray:
    """For each tag's number, its lowest step above that tag's entry in `after`."""
    lowest = np.full(len(after), _NEVER)
    for writer in writers:
        tag, step = writer.file.tag, writer.file.step
        chosen = writer.is_point & (step > after[tag])
        np.minimum.at(lowest, tag[chosen], step[chosen])
    return lowest
