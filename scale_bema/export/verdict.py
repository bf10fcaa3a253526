"""How a run chose the weights to ship, and what they gained. It is part of their export record."""

from dataclasses import dataclass, field
from pathlib import Path

from scale_bema.file_names import BEMA_MODEL
from scale_bema.text import against

MIN_TEST_EXAMPLES, MIN_TEST_GROUPS = 20, 4
"""With fewer, the standard error is itself too uncertain to go by."""


@dataclass(frozen=True)
class Comparison:
    """Some weights and the live ones on the test split. A value that is not finite is None."""

    examples: int
    score: float | None
    live: float | None
    gain: float | None
    """Positive if `score` is the better one."""
    standard_error: float | None
    groups: int = 0
    """How many scores the standard error rests on."""

    @property
    def loses(self) -> bool:
        """Where neither has a score, there is no reason to prefer the live weights."""
        return self.live is not None and (self.gain is None or self.gain < 0)

    @property
    def is_small(self) -> bool:
        return self.examples < MIN_TEST_EXAMPLES or 0 < self.groups < MIN_TEST_GROUPS

    @property
    def clearly_wins(self) -> bool:
        """By two standard errors, or by three where that is itself uncertain."""
        if self.gain is None:
            return self.score is not None
        return self.gain > (self.standard_error or 0) * (3 if self.is_small else 2)


@dataclass(frozen=True)
class Verdict:
    step: int
    weights: str
    """What is shipped, in words."""
    folder: str = BEMA_MODEL
    """The name of the folder to ship."""
    why_untuned: str | None = None
    metric: str = "loss"
    maximize: bool = False
    selection_examples: int = 0
    fit: str | None = None
    """The winner on the selection split."""
    trials: list[tuple[str, float | None]] = field(default_factory=list)
    """Each candidate, with its score on the selection split."""
    test: Comparison | None = None
    """Of the shipped weights, or else of the `rejected` ones."""
    rejected: str | None = None
    """If the live weights are shipped, the best of the averages."""

    def lines(self, run: Path) -> list[str]:
        """What the run in the folder `run` prints at its end."""
        lines = [f"Ship {run / self.folder}", f"It holds {self.weights} at step {self.step:,}."]
        if self.why_untuned:
            lines.append(f"Nothing was tuned: {self.why_untuned}.")
        if self.test and not self.rejected and self.fit not in (None, self.weights):
            lines.append(f"Tuning found {self.fit}, which did not clearly do better in the test.")
        if self.test:
            lines.append(self._describe(self.test))
        elif self.trials:
            lines.append(
                f"No average beat them on {self.selection_examples:,} held-out example(s)."
            )
        return lines

    def _describe(self, test: Comparison) -> str:
        subject = f"the {self.metric} of {self.rejected}" if self.rejected else f"its {self.metric}"
        start = f"On {test.examples:,} held-out example(s) that took no part in tuning, {subject}"
        if test.score is None:
            return f"{start} is not finite."
        if test.live is None or test.gain is None:
            return f"{start} is {test.score:.4f}, and that of the live weights is not finite."
        text = f"{start} is {against(test.score, test.live)} for the live weights: "
        text += f"{'a gain of' if test.gain >= 0 else 'worse by'} {abs(test.gain):.4f}"
        if test.standard_error is not None:
            text += f" ± {test.standard_error:.4f} (standard error)"
        if test.is_small:
            return f"{text}. That is too little data to tell it from noise."
        if test.standard_error is None:
            return f"{text}. Its standard error is not known."
        within_noise = abs(test.gain) <= 2 * test.standard_error
        return f"{text}. That is within noise." if within_noise else f"{text}."
