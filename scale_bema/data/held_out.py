"""Splits the examples into a training set and a held-out set, so that none is in both."""

import hashlib
from typing import NamedTuple

import numpy as np

from scale_bema.data.order import Order
from scale_bema.data.sources import Catalog
from scale_bema.errors import InputError

HELD_OUT_SHARE, MAX_HELD_OUT = 0.05, 500
FINGERPRINT_VERSION = 1


class Earlier(NamedTuple):
    """What a checkpoint has recorded of its run's data."""

    fingerprint: str
    held_out_rows: list[int]


class Split(NamedTuple):
    """`train` and `eval` are index entries."""

    train: np.ndarray
    eval: np.ndarray
    held_out_rows: list[int]
    """The digests of the rows that were taken from `data.train`, if there is no `data.eval`."""
    notes: list[str]


def fingerprint(index: np.ndarray) -> str:
    digests = index["digest"].tobytes()
    return f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests).hexdigest()[:32]}"


def hold_out(
    whole: Catalog, given: Catalog | None, earlier: Earlier | None, *, same_sources: bool
) -> Split:
    """`whole` describes `data.train`, and `given` describes `data.eval` if that is set."""
    rows: list[int] = []
    if given:
        held_out, notes = given.index, []
    else:
        held_out, rows = _choose_rows(whole.index, earlier.held_out_rows if earlier else [])
        notes = [
            f"eval: data.eval is not set, so {len(held_out):,} training examples are held out."
        ]

    # Copies of held-out examples leave the training set. They stay if nothing would remain, or if
    # a resumed run has already been training on them.
    train = whole.index[~np.isin(whole.index["digest"], held_out["digest"])]
    if not len(train) or (earlier and earlier.fingerprint == fingerprint(whole.index)):
        train = whole.index
    if (copies := len(whole.index) - len(train) - (0 if given else len(held_out))) > 0:
        notes.append(f"train: {copies:,} copies of held-out examples are left out.")

    # An example is not evaluated if its last answer is trained on within another example, such as
    # a longer conversation.
    learned = whole.answers["digest"][np.isin(whole.answers["offset"], train["offset"])]
    answers = (given or whole).answers
    last_answers = answers[np.searchsorted(answers["offset"], held_out["offset"], side="right") - 1]
    unseen = held_out[~np.isin(last_answers["digest"], learned)]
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


def _choose_rows(index: np.ndarray, held_before: list[int]) -> tuple[np.ndarray, list[int]]:
    """The examples and the digests of some rows. The seed plays no part, so runs compare."""
    starts, digests = index["row_start"], index["row_digest"]
    # A row is represented by its last example, which has the whole of a conversation.
    lasts = np.flatnonzero(np.append(starts[1:] != starts[:-1], True))
    distinct = lasts[np.sort(np.unique(index["digest"][lasts], return_index=True)[1])]
    # A resumed run keeps its held-out rows if most are still there: it has trained on all others.
    chosen = distinct[np.isin(digests[distinct], np.array(held_before, np.uint64))]
    if 2 * len(chosen) <= len(held_before):
        count = min(max(round(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
        chosen = distinct[Order(len(distinct), seed=0).take(0, count)]
    examples = [index[starts[last] : last + 1] for last in chosen]
    return np.concatenate(examples), digests[chosen].tolist()
