"""Which examples are trained on, and which are held out. None is both."""

import hashlib
from typing import NamedTuple

import numpy as np

from scale_bema.data.order import Order
from scale_bema.data.sources import Summary
from scale_bema.errors import InputError

HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 500
FINGERPRINT_VERSION = 1


class Earlier(NamedTuple):
    """What a checkpoint has recorded of its run's data."""

    fingerprint: str
    held_out_rows: list[int]


class Split(NamedTuple):
    train: np.ndarray
    """Index entries, as are those of `eval`."""
    eval: np.ndarray
    held_out_rows: list[int]
    """The text digests of the rows that were chosen, if there is no `data.eval`."""
    notes: list[str]


def fingerprint(index: np.ndarray) -> str:
    digests = index["digest"].tobytes()
    return f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests).hexdigest()[:32]}"


def split(
    whole: Summary, given: Summary | None, earlier: Earlier | None, *, same_sources: bool
) -> Split:
    """`whole` is of `data.train`, and `given` of `data.eval`."""
    rows: list[int] = []
    if given:
        held_out, notes = given.index, []
    else:
        held_out, rows = _choose(whole, earlier.held_out_rows if earlier else [])
        notes = [
            f"eval: data.eval is not set, so {len(held_out):,} training examples are held out."
        ]

    # Copies leave the training set, unless none would remain or the run has trained on them.
    train = whole.index[~np.isin(whole.index["digest"], held_out["digest"])]
    if not len(train) or (earlier and earlier.fingerprint == fingerprint(whole.index)):
        train = whole.index
    if (copies := len(whole.index) - len(train) - (0 if given else len(held_out))) > 0:
        notes.append(f"train: {copies:,} copies of held-out examples are left out.")

    # An answer may also be learned as a part of another example, such as a longer conversation.
    learned = whole.answers["digest"][np.isin(whole.answers["number"], train["number"])]
    unseen = held_out[~np.isin(_last_answers(given or whole, held_out), learned)]
    if len(unseen):
        if count := len(held_out) - len(unseen):
            notes.append(f"eval: {count:,} examples are left out, as their answers are trained on.")
        return Split(train, unseen, rows, notes)
    if same_sources:
        return Split(
            train, held_out, [], ["eval: data.eval is data.train, so nothing is held out."]
        )
    if given:
        raise InputError(
            "Every example of data.eval is also in the training set, and would be trained on. "
            "Give another data.eval, or none."
        )
    raise InputError(
        "No example of data.train can be held out: it has only one distinct example, or the run "
        "trains on the same answers. Give data.eval; it may be the same file."
    )


def _choose(whole: Summary, held_before: list[int]) -> tuple[np.ndarray, list[int]]:
    """Some rows' examples and text digests. The seed plays no part, so runs can be compared."""
    rows, texts = whole.origins["row"], whole.origins["text_digest"]
    # A row is told by its last example, which has all of a conversation.
    lasts = np.flatnonzero(np.append(rows[1:] != rows[:-1], True))
    distinct = lasts[np.sort(np.unique(whole.index["digest"][lasts], return_index=True)[1])]
    # If the data is largely what it was, any other rows have been trained on.
    chosen = distinct[np.isin(texts[distinct], np.array(held_before, np.uint64))]
    if 2 * len(chosen) <= len(held_before):
        count = min(max(round(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
        chosen = distinct[Order(len(distinct), seed=0).take(0, count)]
    examples = [whole.index[rows[last] : last + 1] for last in chosen]
    return np.concatenate(examples), texts[chosen].tolist()


def _last_answers(summary: Summary, index: np.ndarray) -> np.ndarray:
    ends = np.searchsorted(summary.answers["number"], index["number"], side="right")
    return summary.answers["digest"][ends - 1]
