"""A cell of the study is one task at one schedule, over seeds. It is held to the targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

GAMMAS = (3, 7, 17, 35)
TOLERANCE = 0.005
"""The most by which the tuned weights, or an untuned power average, may trail the live loss."""
DECAY_SHARE = 0.85
"""The least that tuning must gain at a constant rate, as a share of what a real decay gains."""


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

    def tuned_share(self, gamma: int, rival: Sequence[float]) -> float | None:
        """Tuning's gain as a share of that of the `rival` changes, if they gain anything."""
        return mean(self.changes(f"tuned {gamma}")) / mean(rival) if mean(rival) < 0 else None

    def misses(self, gamma: int) -> list[str]:
        """The targets that the means over seeds miss, by their names in docs/choosing.md."""
        tuned = mean(self.changes(f"tuned {gamma}"))
        met = {"1": tuned <= TOLERANCE}
        if self.decayed is not None:
            met["2a"] = tuned <= DECAY_SHARE * mean(self.decay_changes())
            met["2b"] = tuned <= mean(self.changes("BEMA"))
        met["3"] = mean(self.changes(f"power {gamma}")) <= TOLERANCE
        return [target for target, is_met in met.items() if not is_met]
