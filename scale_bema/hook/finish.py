"""The end of a run, for the trainer and every callback: choosing the weights to ship.

A framework supplies its held-out data as a `HeldOut`. `finish` fits a mix on the selection split,
tests it on the test split against the untuned average and the live weights, and exports the winner
with a verdict. Every rank calls every function.
"""

import math
import random
import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from scale_bema.averaging.average_set import Choice, Fit
from scale_bema.averaging.blend import LIVE
from scale_bema.errors import ScaleBemaError
from scale_bema.export.earlier_outputs import set_aside, withdraw_verdict
from scale_bema.export.record import Comparison, Verdict
from scale_bema.file_names import BEMA_MODEL
from scale_bema.hook import exporting, tuning
from scale_bema.hook.bema import BEMA
from scale_bema.hook.reporting import Advance, ShowProgress, heartbeat
from scale_bema.hook.swap import Swapped
from scale_bema.parallel import ranks

MAX_SELECTION_EXAMPLES = 256
MAX_TEST_EXAMPLES = 1024
TEST_GROUPS = 16
"""The test split is scored in groups, whose spread gives the standard error."""


_LIVE = Choice("live")


class CannotScore(ScaleBemaError):
    """Raised on all ranks. Its message completes the sentence "Nothing was tuned: ..."."""


class Score(NamedTuple):
    value: float
    weight: float
    """What `value` is a mean over, such as tokens or examples."""


class Splits(NamedTuple):
    """The indices of the units that fit the mix, and of those that test it."""

    selection: list[int]
    test_groups: list[list[int]]

    @property
    def test(self) -> list[int]:
        return sorted(unit for group in self.test_groups for unit in group)


@dataclass(frozen=True)
class HeldOut:
    """Data in units that can be scored alone: examples, or batches. The same on every rank."""

    units: int
    score: Callable[[Sequence[int]], Score]
    """Scores the weights that the model holds on some units. Every rank gets the same result."""
    unit_examples: float = 1
    """The mean number of examples in a unit."""
    metric: str = "loss"
    maximize: bool = False
    is_mean: bool = True
    """Whether the metric of the whole is the mean of its parts', as a loss is and F1 is not."""
    selection_examples: int | None = None
    """By default a quarter, up to `MAX_SELECTION_EXAMPLES`."""

    def examples(self, units: Sequence[int]) -> int:
        return round(len(units) * self.unit_examples)

    def splits(self) -> Splits:
        """Both splits come from all over the data, which may be sorted. A lone unit only tests."""
        shuffler = random.Random(0)
        usual = min(self.units * self.unit_examples / 4, MAX_SELECTION_EXAMPLES)
        count = max(1, int((self.selection_examples or usual) / self.unit_examples))
        selection = _spread(range(self.units), min(count, self.units - 1), shuffler)

        others = sorted(set(range(self.units)) - set(selection))
        count = max(TEST_GROUPS, int(MAX_TEST_EXAMPLES / self.unit_examples))
        test = _spread(others, min(count, len(others)), shuffler)
        shuffler.shuffle(test)
        groups = [sorted(test[first::TEST_GROUPS]) for first in range(TEST_GROUPS)]
        return Splits(selection, [group for group in groups if group])


def claim_outputs(bema: BEMA, *targets: Path) -> None:
    """Make sure that no earlier export in `targets` passes for the result of this run, if it dies.

    Another run's export is moved aside. If this run resumes after an export of its own, that
    export's verdict is set to null. Call it before training, after loading any state.
    """
    with ranks.use_process_group(bema.process_group):
        bema.progress.run = bema.progress.run or ranks.broadcast_object(secrets.token_hex(8))
        for target in targets:
            set_aside(target, bema.progress.run, resumed_at=bema.step)
            withdraw_verdict(target)


def finish(
    bema: BEMA,
    folder: Path,
    held_out: HeldOut | str,
    *,
    name: str = BEMA_MODEL,
    tokenizer: Any = None,
    write_copies: Callable[[], None] | None = None,
    ship: str | None = None,
    progress: ShowProgress = heartbeat,
) -> Verdict:
    """Write the weights to ship to `folder / name`, with the verdict. Reads then give them too.

    Args:
        held_out: What to tune and test on, or the reason why there is nothing.
        write_copies: Writes the default weights in other forms. It goes first, because the verdict
            on disk is what marks the run as finished.
        ship: The folder that the verdict names, if that is one of the copies.
    """
    with ranks.use_process_group(bema.process_group):
        bema.listener.verify()
        verdict = replace(decide(bema, held_out, progress), folder=ship or name)
        set_aside(folder / name, bema.progress.run)
        if write_copies:
            withdraw_verdict(folder / name)
            write_copies()
        exporting.export(
            bema.listener, folder / name, Choice(), verdict=asdict(verdict), tokenizer=tokenizer
        )
    return verdict


def decide(bema: BEMA, held_out: HeldOut | str, progress: ShowProgress = heartbeat) -> Verdict:
    """Choose the weights to ship, and make them what reads give by default at this step."""
    bema.progress.fit = None
    untuned = bema.averages.resolve(Choice(), bema.progress)
    if bema.averages.blend(untuned, bema.progress) == LIVE:
        untuned = _LIVE
    if [*bema.averages.ingredients(bema.progress)] == ["live"]:
        held_out = "no average has made an update"
    if isinstance(held_out, str):
        return Verdict(bema.step, str(untuned), why_untuned=held_out)
    try:
        chosen, verdict = _tune_and_test(bema, held_out, untuned, progress)
    except CannotScore as reason:
        return Verdict(bema.step, str(untuned), why_untuned=str(reason).rstrip("."))
    bema.progress.fit = Fit(bema.step, chosen)
    return verdict


def _tune_and_test(
    bema: BEMA, held_out: HeldOut, untuned: Choice, progress: ShowProgress
) -> tuple[Choice, Verdict]:
    splits, search = held_out.splits(), tuning.Search(bema.averages, bema.progress)
    verdict = Verdict(bema.step, "", metric=held_out.metric, maximize=held_out.maximize)
    # Three candidates are tested: by groups, and for a metric that is no mean also as a whole.
    test_passes = 3 if held_out.is_mean else 6
    work = search.most_trials * len(splits.selection) + test_passes * len(splits.test)

    with progress("Tuning", work) as advance, bema.listener.swap.evaluating_in_turn() as swapped:
        scorer = _Scorer(swapped, held_out, splits, advance)
        fit = untuned
        why_untuned: str | None = "the held-out data is too small to split"
        if splits.selection:
            try:
                found = search.run(scorer.on_selection, maximize=held_out.maximize)
                fit, why_untuned = found.best, None
                trials = [(str(trial.choice), _finite(trial.score)) for trial in found.trials]
                verdict = replace(verdict, fit=str(fit), trials=trials)
            except tuning.NoFiniteScore:
                why_untuned = f"no weights have a finite {held_out.metric} on the selection split"
        scorer.test([*dict.fromkeys([_LIVE, untuned, fit])])

    if scorer.compare(fit, _LIVE).examples == 0:
        raise CannotScore(f"no weights have a finite held-out {held_out.metric}")
    # A fit to a few examples is mostly their noise, so it must show that it is worth shipping.
    plain = _LIVE if scorer.compare(untuned, _LIVE).loses else untuned
    chosen = fit if fit != _LIVE and scorer.compare(fit, plain).clearly_wins else plain
    # The verdict compares an average with the live weights, even if those are shipped.
    tested = next((choice for choice in (chosen, fit, untuned) if choice != _LIVE), None)
    return chosen, replace(
        verdict,
        weights=str(chosen),
        why_untuned=why_untuned,
        selection_examples=held_out.examples(splits.selection),
        test=scorer.compare(tested, _LIVE) if tested else None,
        rejected=str(tested) if tested and tested != chosen else None,
    )


class _Scorer:
    """Swaps in each candidate, scores it, and keeps its scores on the test split."""

    def __init__(
        self, swapped: Swapped, held_out: HeldOut, splits: Splits, advance: Advance
    ) -> None:
        self._swapped, self._advance = swapped, advance
        self._held_out, self._splits = held_out, splits
        self._whole: dict[Choice, float] = {}
        self._groups: dict[Choice, list[Score]] = {}

    def on_selection(self, choice: Choice) -> float:
        return self._scores(choice, [self._splits.selection])[0].value

    def test(self, choices: Sequence[Choice]) -> None:
        """Score the test split, for `compare`."""
        is_mean, splits = self._held_out.is_mean, self._splits
        if not is_mean:
            self._whole = {c: self._scores(c, [splits.test])[0].value for c in choices}
        # An AUC may fail on a small group. With no standard error, the better score then wins.
        with nullcontext() if is_mean else suppress(CannotScore):
            self._groups = {c: self._scores(c, splits.test_groups) for c in choices}

    def compare(self, choice: Choice, rival: Choice) -> Comparison:
        """On the test split. All ranks get rank 0's figures, and so make the same choice."""
        # A group that no weights can score, as one without labels, says nothing about them.
        kept = [
            index
            for index, scores in enumerate(zip(*self._groups.values(), strict=True))
            if any(math.isfinite(score.value) for score in scores)
        ]
        own, other = ([self._groups[c][index] for index in kept] for c in (choice, rival))
        if self._held_out.is_mean:
            score, rivals = mean(own), mean(other)
            units = [unit for index in kept for unit in self._splits.test_groups[index]]
        else:
            score, rivals, units = self._whole[choice], self._whole[rival], self._splits.test
        gain = score - rivals if self._held_out.maximize else rivals - score
        gaps = [Score(a.value - b.value, a.weight) for a, b in zip(own, other, strict=True)]
        figures = _finite(score), _finite(rivals), _finite(gain), _finite(_standard_error(gaps))
        examples = self._held_out.examples(units)
        return ranks.broadcast_object(Comparison(examples, *figures, groups=len(kept)))

    def _scores(self, choice: Choice, groups: Sequence[list[int]]) -> list[Score]:
        scores = []
        with self._swapped(choice):
            for units in groups:
                scores.append(self._held_out.score(units))
                self._advance(len(units))
        return scores


def _spread(units: Sequence[int], count: int, shuffler: random.Random) -> list[int]:
    """A random one from each of `count` equal stretches. A fixed stride could follow a pattern."""
    edges = [len(units) * part // max(count, 1) for part in range(count + 1)]
    return [units[shuffler.randrange(start, end)] for start, end in pairwise(edges)]


def mean(scores: Sequence[Score]) -> float:
    """Each counts by its weight."""
    total = sum(score.weight for score in scores)
    return sum(score.value * score.weight for score in scores) / total if total else math.nan


def _standard_error(groups: Sequence[Score]) -> float:
    """The standard error of the groups' `mean`. NaN with fewer than two groups."""
    groups = [group for group in groups if group.weight]
    if len(groups) < 2:
        return math.nan
    centre, total = mean(groups), sum(group.weight for group in groups)
    spread = math.hypot(*(group.weight / total * (group.value - centre) for group in groups))
    return spread * math.sqrt(len(groups) / (len(groups) - 1))


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
