"""The end of a run, for the trainer and every callback: choosing the weights to ship, and writing
them. Every rank calls every function."""

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from scale_bema.averaging.average_set import Fit
from scale_bema.averaging.blend import LIVE
from scale_bema.averaging.choice import Choice
from scale_bema.export.writer import MAX_FILE_BYTES
from scale_bema.file_names import BEMA_MODEL
from scale_bema.hook import exporting, tuning
from scale_bema.hook.bema import BEMA
from scale_bema.hook.console import Advance, ShowProgress, heartbeat
from scale_bema.hook.held_out import CannotScore, HeldOut, Score, Splits, mean, standard_error
from scale_bema.parallel import ranks
from scale_bema.run_folder.earlier_outputs import set_aside
from scale_bema.run_folder.verdict import Comparison, Verdict

INTERRUPTED = "the job ended while it was tuning"
"""The reason in a verdict that is written beforehand, where no checkpoint would be left."""


def claim(bema: BEMA, *targets: Path) -> None:
    """Before training, set aside the exports in `targets` that this run does not go on from.

    Otherwise a kill would leave them looking like its result. Call it after loading any state.
    """
    with ranks.among(bema.process_group):
        bema.progress.run = bema.progress.run or ranks.broadcast_object(secrets.token_hex(8))
        for target in targets:
            set_aside(target, bema.progress.run, resumed_at=bema.step)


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
        verdict = replace(decide(bema, held_out, progress), folder=ship or name)
        set_aside(folder / name, bema.progress.run)
        if write_copies:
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
        untuned = Choice("live")
    if isinstance(held_out, str):
        return Verdict(bema.step, str(untuned), why_untuned=held_out)
    try:
        chosen, verdict = _tune_and_test(bema, held_out, untuned, progress)
    except CannotScore as reason:
        return Verdict(bema.step, str(untuned), why_untuned=str(reason).rstrip("."))
    bema.progress.fit = Fit(bema.step, chosen)
    return verdict


def _tune_and_test(
    bema: BEMA, held_out: HeldOut, chosen: Choice, progress: ShowProgress
) -> tuple[Choice, Verdict]:
    splits, search = held_out.splits(), tuning.Search(bema.averages, bema.progress)
    verdict = Verdict(bema.step, "", metric=held_out.metric, maximize=held_out.maximize)
    test_passes = 2 if held_out.is_mean else 4
    work = search.most_trials * len(splits.selection) + test_passes * len(splits.test)

    with progress("Tuning", work) as advance:
        scorer = _Scorer(bema, held_out, splits, advance)
        if splits.selection:
            try:
                found = search.run(scorer.on_selection, maximize=held_out.maximize)
            except tuning.NoFiniteScore:
                raise CannotScore(f"no weights have a finite held-out {held_out.metric}") from None
            chosen = found.best
            verdict = replace(
                verdict,
                selection_examples=held_out.examples(splits.selection),
                trials=[(str(trial.choice), _finite(trial.score)) for trial in found.trials],
            )
        else:
            verdict = replace(verdict, why_untuned="the held-out data is too small to split")
        if chosen != Choice("live"):
            test = scorer.against_live(chosen)
            verdict = replace(verdict, test=test)
            if test.score is None or (test.gain is not None and test.gain < 0):
                chosen, verdict = Choice("live"), replace(verdict, rejected=str(chosen))
    return chosen, replace(verdict, weights=str(chosen))


class _Scorer:
    def __init__(self, bema: BEMA, held_out: HeldOut, splits: Splits, advance: Advance) -> None:
        self._bema, self._held_out, self._splits, self._advance = bema, held_out, splits, advance

    def on_selection(self, choice: Choice) -> float:
        return self._scores(choice, [self._splits.selection])[0].value

    def against_live(self, choice: Choice) -> Comparison:
        held_out, splits = self._held_out, self._splits
        if held_out.is_mean:
            groups = self._paired(choice, splits.test_groups)
            score, live = (mean([pair[side] for pair in groups]) for side in (0, 1))
        else:
            score, live = (
                self._scores(c, [splits.test])[0].value for c in (choice, Choice("live"))
            )
            groups = []
            # An AUC may fail on a few examples. Only the standard error is lost then.
            with suppress(CannotScore):
                groups = self._paired(choice, splits.test_groups)
        gain = score - live if held_out.maximize else live - score
        gaps = [Score(own.value - other.value, own.weight) for own, other in groups]
        figures = _finite(score), _finite(live), _finite(gain), _finite(standard_error(gaps))
        comparison = Comparison(held_out.examples(splits.test), *figures, groups=len(groups))
        return ranks.broadcast_object(comparison)  # so that no rank ships other weights

    def _paired(self, choice: Choice, groups: Sequence[list[int]]) -> list[tuple[Score, Score]]:
        """With the live weights' scores. A group that neither can score, as one without labels,
        says nothing of the weights and is left out."""
        pairs = zip(self._scores(choice, groups), self._scores(Choice("live"), groups), strict=True)
        return [pair for pair in pairs if any(math.isfinite(score.value) for score in pair)]

    def _scores(self, choice: Choice, groups: Sequence[list[int]]) -> list[Score]:
        scores = []
        with self._bema.swapped(choice):
            for units in groups:
                scores.append(self._held_out.score(units))
                self._advance(len(units))
        return scores


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
