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
    """What the checkpoint that is being resumed has recorded of its run's data."""

    fingerprint: str
    held_out_rows: list[int]


class Split(NamedTuple):
    """`train` and `eval` are arrays of `store.INDEX_ENTRY`."""

    train: np.ndarray
    eval: np.ndarray
    held_out_rows: list[int]
    """The digests of the rows that were taken from `data.train`, if there is no `data.eval`."""
    notes: list[str]


def fingerprint(index: np.ndarray) -> str:
    digests = index["digest"].tobytes()
    return f"{FINGERPRINT_VERSION}-{hashlib.sha256(digests).hexdigest()[:32]}"


def hold_out(
    train_data: Catalog, eval_data: Catalog | None, earlier: Earlier | None, *, same_sources: bool
) -> Split:
    """`train_data` describes `data.train`, and `eval_data` describes `data.eval` if that is set."""
    index = train_data.index
    rows: list[int] = []
    if eval_data:
        held_out, notes = eval_data.index, []
    else:
        held_out, rows = _choose_rows(index, earlier.held_out_rows if earlier else [])
        notes = [
            f"eval: data.eval is not set, so {len(held_out):,} training examples are held out."
        ]

    # Copies of held-out examples leave the training set. They stay if nothing would remain, or if
    # a resumed run has already been training on them.
    train = index[~np.isin(index["digest"], held_out["digest"])]
    if not len(train) or (earlier and earlier.fingerprint == fingerprint(index)):
        train = index
    if (copies := len(index) - len(train) - (0 if eval_data else len(held_out))) > 0:
        notes.append(f"train: {copies:,} copies of held-out examples are left out.")

    # An example is not evaluated if its last answer is trained on within another example, such as
    # a longer conversation.
    trained = train_data.answers["digest"][np.isin(train_data.answers["offset"], train["offset"])]
    answers = (eval_data or train_data).answers
    last_answers = answers[np.searchsorted(answers["offset"], held_out["offset"], side="right") - 1]
    unseen = held_out[~np.isin(last_answers["digest"], trained)]
    if len(unseen):
        if count := len(held_out) - len(unseen):
            notes.append(f"eval: {count:,} examples are left out, as their answers are trained on.")
        return Split(train, unseen, rows, notes)
    if same_sources:
        note = "eval: data.eval is data.train, so nothing is held out."
        return Split(train, held_out, [], [note])
    if eval_data:
        raise InputError(
            "Every example of data.eval is also in the training set, and would be trained on. "
            "Give another data.eval, or none."
        )
    raise InputError(
        "No example of data.train can be held out: it has only one distinct example, or the run "
        "trains on the same answers. Give data.eval; it may be the same file."
    )


def _choose_rows(index: np.ndarray, held_before: list[int]) -> tuple[np.ndarray, list[int]]:
    """The held-out rows' examples and digests. The seed is fixed, so that runs are comparable."""
    starts, digests = index["row_start"], index["row_digest"]
    # Rows are compared by their last example, which holds the whole conversation.
    lasts = np.flatnonzero(np.append(starts[1:] != starts[:-1], True))
    distinct = lasts[np.sort(np.unique(index["digest"][lasts], return_index=True)[1])]
    # A resumed run keeps its held-out rows if most are still there: it has trained on all others.
    chosen = distinct[np.isin(digests[distinct], np.array(held_before, np.uint64))]
    if 2 * len(chosen) <= len(held_before):
        count = min(max(round(len(distinct) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
        chosen = distinct[Order(len(distinct), seed=0).take(0, count)]
    examples = [index[starts[last] : last + 1] for last in chosen]
    return np.concatenate(examples), digests[chosen].tolist()
