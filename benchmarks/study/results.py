"""A cell of the study is one task at one schedule, over seeds. It is held to the targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

TOLERANCE = 0.005
"""The most by which the shipped weights may trail the live loss."""
COOLDOWN_SHARE = 0.85
"""The least that they must gain at a constant rate, as a share of what a cooldown gains."""


@dataclass(frozen=True)
class Cell:
    task: str
    schedule: str
    rate: float
    runs: Sequence[dict[str, Any]]
    """For each seed, a metric's value by the name of the weights."""
    decayed: Sequence[dict[str, Any]] | None = None
    """At a constant rate: the runs of the same seeds with a decaying one."""
    cooled: Sequence[float] | None = None
    """At a constant rate: the live loss of each seed when only the last steps decay."""

    def live(self, metric: str = "loss") -> list[float]:
        return [run[metric]["live"] for run in self.runs]

    def changes(self, weights: str, metric: str = "loss") -> list[float]:
        """Each seed's value less its own live value: seeds differ more than averages do."""
        return [run[metric][weights] - run[metric]["live"] for run in self.runs]

    def decay_changes(self, metric: str = "loss") -> list[float]:
        """What a real decay does to each seed's live value. Empty if the rate decays already."""
        if self.decayed is None:
            return []
        pairs = zip(self.decayed, self.live(metric), strict=True)
        return [run[metric]["live"] - live for run, live in pairs]

    def cooldown_changes(self) -> list[float]:
        if self.cooled is None:
            return []
        return [cooled - live for cooled, live in zip(self.cooled, self.live(), strict=True)]

    def share_of(self, rival: Sequence[float]) -> float | None:
        """The gain of auto as a share of that of the `rival` changes, if they gain anything."""
        return mean(self.changes("auto")) / mean(rival) if mean(rival) < 0 else None

    def misses(self) -> list[str]:
        """The targets that the means over seeds miss, each named after its rival."""
        auto = mean(self.changes("auto"))
        met = {"live": auto <= TOLERANCE, "standard": auto <= mean(self.changes("standard"))}
        if self.cooled is not None:
            met["cooldown"] = auto <= COOLDOWN_SHARE * mean(self.cooldown_changes())
        return [target for target, is_met in met.items() if not is_met]
