"""The end of a run, for the trainer and every callback: choosing the weights to ship, and writing
them. Every rank calls every function."""

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from scale_bema.averaging.average_set import Fit
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.choice import Choice
from scale_bema.export.writer import MAX_FILE_BYTES
from scale_bema.file_names import BEMA_MODEL
from scale_bema.hook import exporting, tuning
from scale_bema.hook.bema import BEMA, Swapped, swapping_in_turn
from scale_bema.hook.console import Advance, ShowProgress, heartbeat
from scale_bema.hook.held_out import CannotScore, HeldOut, Score, Splits, mean, standard_error
from scale_bema.parallel import ranks
from scale_bema.run_folder.earlier_outputs import set_aside, withdraw_verdict
from scale_bema.run_folder.verdict import Comparison, Verdict

_LIVE = Choice("live")

INTERRUPTED = "the job ended while it was tuning"
"""The reason in a verdict that is written beforehand, where no checkpoint would be left."""


def claim(bema: BEMA, *targets: Path) -> None:
    """Before training, set aside the exports in `targets` that this run does not go on from, and
    withdraw the verdict of those that it does.

    Otherwise a kill would leave them looking like its result. Call it after loading any state.
    """
    with ranks.among(bema.process_group):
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
    with ranks.among(bema.process_group):
        bema._attached_listener.verify()
        verdict = replace(decide(bema, held_out, progress), folder=ship or name)
        set_aside(folder / name, bema.progress.run)
        if write_copies:
            withdraw_verdict(folder / name)
            write_copies()
        options = {"tokenizer": tokenizer, "verdict": asdict(verdict)}
        exporting.export(
            bema._attached_listener, folder / name, Choice(), MAX_FILE_BYTES, **options
        )
    return verdict


def decide(bema: BEMA, held_out: HeldOut | str, progress: ShowProgress = heartbeat) -> Verdict:
    """Make the weights to ship the hook's default at this step."""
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
    test_passes = 3 if held_out.is_mean else 6
    work = search.most_trials * len(splits.selection) + test_passes * len(splits.test)

    with progress("Tuning", work) as advance, swapping_in_turn(bema) as swapped:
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
    # If the live weights are shipped, the figures are those of their closest rival.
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
        # An AUC may fail on a few examples. Only the standard error is lost then.
        with nullcontext() if is_mean else suppress(CannotScore):
            self._groups = {c: self._scores(c, splits.test_groups) for c in choices}

    def compare(self, choice: Choice, rival: Choice) -> Comparison:
        """Rank 0's figures, so that no rank ships other weights."""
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
        figures = _finite(score), _finite(rivals), _finite(gain), _finite(standard_error(gaps))
        examples = self._held_out.examples(units)
        return ranks.broadcast_object(Comparison(examples, *figures, groups=len(kept)))

    def _scores(self, choice: Choice, groups: Sequence[list[int]]) -> list[Score]:
        scores = []
        with self._swapped(choice):
            for units in groups:
                scores.append(self._held_out.score(units))
                self._advance(len(units))
        return scores


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
